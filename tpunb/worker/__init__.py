"""The main programs of the processes that run user code."""
