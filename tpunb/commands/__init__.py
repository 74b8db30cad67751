"""What the `tpunb` command's subcommands do."""
