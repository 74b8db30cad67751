"""Protected variables on one rank: finding them, copying those that have changed, and bringing them back."""
