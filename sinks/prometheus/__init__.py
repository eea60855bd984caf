"""Prometheus metrics: sums of the digests, under a cap on the number of series."""
