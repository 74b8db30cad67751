"""What code that was written for one host needs on several."""
