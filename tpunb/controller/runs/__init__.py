"""Training runs as the controller sees them: their logs, their attempts and their retries."""
