"""Reads metrics from what a run prints."""
