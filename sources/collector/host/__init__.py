"""Reads each process's use of its host from outside: memory, cores and disks."""
