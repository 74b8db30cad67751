"""The log of a training run: its format, how hosts record it, and what a dashboard reads from it."""
