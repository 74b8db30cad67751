"""Compiles a call without running it, and works out its memory, its traffic and its time."""
