"""The memory and the processes of the machine that this process runs on."""
