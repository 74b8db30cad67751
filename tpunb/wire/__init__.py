"""Authenticated sockets between the notebook, the controller and the hosts."""
