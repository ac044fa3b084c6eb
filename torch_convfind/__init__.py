"""A convolution backend for PyTorch that checks and times its kernels beside stock and remembers the fastest."""
