"""The guard, which has all ranks agree before they launch a program or stop for an interrupt."""
