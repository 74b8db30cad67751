"""Checks hosts for what would stop a connection."""
