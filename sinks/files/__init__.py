"""What the trace files and the store share: whole writes, and the disk's free space."""
