"""Magics that look at what is on the slice."""
