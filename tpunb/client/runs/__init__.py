"""Training runs as the notebook sees them: starting them, storing them and finding them again."""
