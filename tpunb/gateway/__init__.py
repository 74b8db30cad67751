"""The process beside the notebook that talks to Ray, so that the kernel never has to."""
