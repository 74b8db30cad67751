"""What `%tpu_profile` needs from JAX. All of it rests on JAX's private names."""
