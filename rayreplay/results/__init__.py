"""Result tables, their files, and comparison. No Ray, no GPU."""
