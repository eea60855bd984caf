"""Tables of NumPy columns, time intervals and caches. Nothing here knows about profiling."""
