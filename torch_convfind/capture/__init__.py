"""`patch`, `fuse` and `fusions`: from a model's modules and Python code to the dispatcher and the planner."""
