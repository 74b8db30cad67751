"""What crosses the wire, and the table of TPU generations. Imports nothing else of tpunb."""
