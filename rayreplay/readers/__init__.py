"""Files to Arrow tables, and back: one reader per format. No Ray, no GPU."""
