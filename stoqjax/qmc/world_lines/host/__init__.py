"""The sequential form of the sweep, compiled by Numba, with a chain for each core."""
