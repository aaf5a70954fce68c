"""Contraction in XLA: unrolled into matrix products, or as loops over a tape of tiles."""
