"""The search for a state of lowest energy, by simulated annealing."""
