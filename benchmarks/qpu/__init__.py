"""The D-Wave suite's experiments. Every QPU in them is simulated."""
