"""Ray nodes that tpunb runs on this machine, and the processes that look after them."""
