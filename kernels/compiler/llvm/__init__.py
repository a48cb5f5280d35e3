"""Lowers kernels to LLVM's intermediate representation, for the CPU."""
