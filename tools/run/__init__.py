"""Starts a job with the collector in it, and an agent beside it."""
