"""Replays the sampled steps of all ranks, to tell why a job is slow and what a fix would gain."""
