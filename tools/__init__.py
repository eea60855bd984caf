"""The command line, and the wiring of sources to sinks."""
