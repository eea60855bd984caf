"""`kinestream doctor --measure`: what profiling costs a job on this machine, CUPTI included."""
