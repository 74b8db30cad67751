"""Plain records that all parts share: slices, hosts, errors and units."""
