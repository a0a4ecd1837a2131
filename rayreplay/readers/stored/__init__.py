"""Traces that rayreplay itself stores: tables of tasks, Parquet files and clean text logs."""
