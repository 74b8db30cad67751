"""Encrypted sockets that carry typed messages and large values between tpunb's processes."""
