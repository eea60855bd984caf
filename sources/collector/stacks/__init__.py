"""Python stacks of profiled processes: sampled by py-spy, or else taken inside the job."""
