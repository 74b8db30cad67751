"""What a process that runs user code is made of: its shell, its handles and its record of failures."""
