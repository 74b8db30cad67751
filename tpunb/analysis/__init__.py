"""Pure functions and state machines: no sockets, no Ray and no framework."""
