"""Rolls files into time windows and deletes the oldest, whatever their format."""
