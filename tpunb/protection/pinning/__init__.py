"""Values that fresh workers must be given: those of a run that is tried again, and those that a replay would lose."""
