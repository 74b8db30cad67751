"""The actor on each host that starts the worker, keeps its output and holds large values for it."""
