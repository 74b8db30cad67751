"""The view of a profile."""
