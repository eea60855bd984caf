"""Reads the store: for `report`, `diff`, `export`, the page and the Python API."""
