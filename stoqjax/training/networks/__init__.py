"""A machine in the form that is trained: its fields, statistics, sweeps and exact sums."""
