"""`make bench` and `make soak`: our costs beside those of our peers, measured in one run."""
