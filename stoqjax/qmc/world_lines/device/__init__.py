"""The cluster and loop move for an accelerator: array operations over space, time and chains."""
