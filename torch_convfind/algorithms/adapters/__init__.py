"""Restate a problem for a solver that cannot take it as it is."""
