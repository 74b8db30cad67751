"""One notebook's link to a connection: it sends requests, follows them and moves large values."""
