"""Looks at a Python process that was started without us."""
