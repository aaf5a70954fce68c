"""Hardware, random numbers, compiled programs, and the runner of long computations."""
