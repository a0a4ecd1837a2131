"""`rayreplay shrink`: fewer ranks, fewer calls and smaller sizes, with the same fault."""
