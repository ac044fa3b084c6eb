"""Convolution solvers for NVIDIA GPUs."""
