"""Reads HLO, the text form of a program that XLA has compiled."""
