"""Widgets on a host: their link to the page, and what `Output` and `tqdm.notebook` need besides."""
