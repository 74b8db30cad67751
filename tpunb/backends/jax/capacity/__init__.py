"""What fits on a device. Both `memory/` and the readers of arrays, on which that builds, need to know."""
