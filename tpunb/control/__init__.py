"""The controller, which owns a connection: its hosts, its requests and the lease."""
