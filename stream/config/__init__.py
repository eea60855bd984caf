"""Options, Kineto's keys and capture requests. Imports no NumPy, so `run` starts quickly."""
