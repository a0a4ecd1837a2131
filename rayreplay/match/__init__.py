"""From a recording to communicators, ordered group calls and findings. No Ray, no GPU."""
