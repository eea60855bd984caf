"""`make bench`: our costs beside those of torch.profiler, measured in one run."""
