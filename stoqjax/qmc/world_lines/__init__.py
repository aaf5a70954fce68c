"""Path-integral ground-state Monte Carlo, extrapolated in the time step and the total time."""
