"""Where activities come from: the collector in a job, trace files, the simulator."""
