"""Works out which kind of cluster this machine is in, and its place there."""
