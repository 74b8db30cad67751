"""The devices' memory: whether there is room, how to make some, and the limit of a simulated device."""
