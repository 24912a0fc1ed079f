"""The simulated grid of `rgma demo`."""
