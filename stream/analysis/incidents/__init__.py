"""The detectors and their policy."""
