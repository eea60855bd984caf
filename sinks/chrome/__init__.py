"""Rolling Chrome trace files, in the dialect that Kineto writes."""
