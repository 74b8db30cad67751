"""Reduces values piece by piece, with the same code on a device and in NumPy."""
