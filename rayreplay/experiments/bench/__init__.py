"""`rayreplay bench`: a sweep over sizes, as nccl-tests runs it."""
