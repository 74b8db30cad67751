"""Runs requests in one order on all hosts, and explains those that make no progress."""
