"""Gives edits of synced files to the modules that a worker has imported."""
