"""Turns kernels into CUDA C++ with `cupyx.jit`. With `gpu_target`, this holds every private name of CuPy in use."""
