"""Reads profiler traces, and works out where the time went. It needs no framework."""
