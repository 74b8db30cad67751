"""The messages that the notebook, the gateway, the controller, the agents and the workers exchange."""
