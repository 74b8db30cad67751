"""Views of meshes, shardings, values and memory."""
