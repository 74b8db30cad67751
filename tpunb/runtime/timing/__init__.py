"""Times steps by when the devices finish them."""
