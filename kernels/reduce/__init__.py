"""Exact reductions of one block, in forms that ranks can merge."""
