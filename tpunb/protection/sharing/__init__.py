"""The parts that variables have in common, such as a dict. Each copy is whole by itself, and says what it shared."""
