"""One or many replays with a purpose. Each runs on an `Engine`, returns data, and prints only progress."""
