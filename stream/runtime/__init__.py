"""Runs the stages: the pipeline, the sinks' queues, history, observers and plug-ins."""
