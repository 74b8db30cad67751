"""Hooks into private parts of JAX, through which the guard sees launches, new arrays and waits."""
