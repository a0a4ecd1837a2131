"""The public functions and classes, and how they look in a notebook."""
