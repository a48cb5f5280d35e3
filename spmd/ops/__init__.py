"""The operations, in one module for each family of NumPy's functions."""

# Importing a module registers its operations.
from . import cumulative, elementwise, extremes, operators, products, quantiles, scattering, statistics  # noqa: F401
