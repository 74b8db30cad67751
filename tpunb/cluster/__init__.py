"""Everything that touches Ray: finding, reserving and simulating slices."""
