"""Reduces each host's trace to a summary, and the summaries to a profile with its findings."""
