"""Exact sums, Philox and other numerics, written once and compiled for the CPU and the GPU."""
