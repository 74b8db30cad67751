"""Starts Ray nodes: on this machine, on the hosts of a slice, or as a simulation."""
