"""Draws the pictures that views embed."""
