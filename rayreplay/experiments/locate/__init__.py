"""`rayreplay locate`: finds bad nodes, links and GPUs by replaying on pairs of nodes."""
