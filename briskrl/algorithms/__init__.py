"""The built-in algorithms, one file each, and what the off-policy ones share."""
