"""The operations, in one module for each family of NumPy's functions."""
