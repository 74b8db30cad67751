"""Turns trace files into `Trace` records."""
