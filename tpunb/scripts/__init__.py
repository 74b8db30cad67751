"""Runs unchanged scripts inside workers that outlive them, as `%tpu_run` does."""
