"""Views of training runs."""
