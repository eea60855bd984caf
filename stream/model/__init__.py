"""The data that flows through an agent: activities, batches, digests, processes, losses."""
