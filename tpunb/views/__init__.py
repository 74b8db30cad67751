"""Records drawn as text, HTML, pictures and widgets."""
