"""What makes a view answer the pointer while a kernel runs. `page.py` explains how."""
