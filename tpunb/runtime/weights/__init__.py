"""Finds the newest weights of a loop that is held or has stopped, in whichever frame they are."""
