"""The hosts of a connection: reserving them, starting their processes, and noticing their loss."""
