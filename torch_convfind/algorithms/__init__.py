"""The solvers, and the passes and adapters that they share."""
