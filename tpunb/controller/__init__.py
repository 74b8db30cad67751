"""The actor that owns a connection: its hosts, the order of its requests, and its runs."""
