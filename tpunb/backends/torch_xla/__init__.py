"""The torch_xla backend."""
