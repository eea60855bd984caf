"""Copies the store and the captures to an S3 bucket."""
