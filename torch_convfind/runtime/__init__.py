"""Compiles kernels and runs plans."""
