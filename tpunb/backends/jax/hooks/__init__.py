"""The one hook on JAX's compilations and the one on its launches. Whatever needs to know of either listens here."""
