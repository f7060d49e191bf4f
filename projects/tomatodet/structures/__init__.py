"""The data types and geometry that all packages share, as NumPy arrays."""
