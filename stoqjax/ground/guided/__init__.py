"""The energy from walkers that a fitted state guides."""
