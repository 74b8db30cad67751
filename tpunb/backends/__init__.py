"""The only importers of a framework. `base.py` says what a backend must do, and `specs.py` lists the backends."""
