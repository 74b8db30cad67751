"""Runs the kernels of `tpunb.arrays.reducing` on the device that holds a shard."""
