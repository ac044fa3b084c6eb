"""Kernels that run before or after a convolution."""
