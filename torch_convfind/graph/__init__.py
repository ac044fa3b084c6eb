"""The planner: from a graph of operators to the kernels of its forward and backward pass."""
