"""Brings a cluster up: on this host, on all hosts of a slice, or as a simulation."""
