"""Talks to an agent that is running."""
