"""Who refers to an object, and putting another in its place."""
