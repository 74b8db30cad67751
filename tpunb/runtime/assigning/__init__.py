"""Makes an assignment to a variable of held code take effect, or refuses it and says what to type."""
