"""Files on the hosts: those that the notebook has synced, and those that it fetches."""
