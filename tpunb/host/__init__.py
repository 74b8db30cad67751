"""What runs on each host: the agent, the worker and the calls that user code makes there."""
