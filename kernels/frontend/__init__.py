"""Turns the user's scalar functions into code with explicit types, which Numba and `cupyx.jit` compile alike."""
