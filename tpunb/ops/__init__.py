"""Operations: the things that a notebook can ask the workers to do. `base.py` says how to add one."""
