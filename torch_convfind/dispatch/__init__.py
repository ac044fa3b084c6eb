"""The per-call path from tensors to the solver that serves them."""
