"""What planning needs from JAX: calls without their data, and devices that are only descriptions."""
