"""What a worker needs to answer a zoom into values that were inspected."""
