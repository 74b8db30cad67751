"""Puts output and progress into the notebook or the terminal."""
