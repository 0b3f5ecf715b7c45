"""The two studies of the scale, which return plain data."""
