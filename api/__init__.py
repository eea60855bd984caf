"""kinestream: an always-on, event-streaming GPU profiler."""
