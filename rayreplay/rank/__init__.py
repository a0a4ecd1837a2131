"""What one rank does: buffers, patterns, timing, and the gpu and cpu backends. No Ray."""
