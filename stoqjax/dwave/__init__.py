"""The Ocean adapter, a simulated QPU, and comparisons with the Boltzmann distribution."""
