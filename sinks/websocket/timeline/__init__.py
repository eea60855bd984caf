"""What the agent holds for its viewers, at several levels of detail. No I/O."""
