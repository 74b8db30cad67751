"""The notebook's side of `%tpu_collective` and `%tpu_plan`."""
