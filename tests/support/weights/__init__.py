"""A stateful test of protection, runs and restarts: `machine.py` acts on a slice, and `model.py` says what to expect."""
