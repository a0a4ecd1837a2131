"""Diagnose NCCL and RCCL logs, and replay their collective calls on a Ray cluster."""
