"""What cells print and display, on its way from the hosts to the notebook."""
