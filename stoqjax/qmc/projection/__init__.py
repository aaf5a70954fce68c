"""Green's-function Monte Carlo: the energy from walkers that a fitted state guides."""
