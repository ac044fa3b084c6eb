"""Convolution solvers for processors."""
