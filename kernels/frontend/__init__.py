"""Turns the user's scalar functions into code with explicit types, which the CPU and the GPU run alike."""
