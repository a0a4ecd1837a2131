"""The array, table and graph helpers that all stages share."""
