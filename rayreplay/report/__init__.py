"""Terminal, HTML and plots."""
