"""The notebook's side of a connection."""
