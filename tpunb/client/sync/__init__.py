"""Keeps the hosts' copy of a project's code current."""
