"""Find: checks, times and ranks the candidates for a problem."""
