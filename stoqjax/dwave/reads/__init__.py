"""How far reads are from a Boltzmann distribution, whatever produced them."""
