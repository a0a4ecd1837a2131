"""One or many replays with a purpose."""
