"""Contraction of a nearly planar machine by a truncated boundary state.

`levels` draws the graph, `layers` cuts it into matrix product operators, `gauge` balances their
weights, `sweep` carries a boundary through them, and `draws` samples on the way back. In
`circuits` the boundary is a quantum state, and the layers are time steps.
"""
