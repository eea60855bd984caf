"""What profiling costs the job, what to observe for that, and estimates for the rest."""
