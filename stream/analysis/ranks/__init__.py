"""Collectives, and who waits for whom."""
