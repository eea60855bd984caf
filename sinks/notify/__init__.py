"""Posts incidents to a webhook."""
