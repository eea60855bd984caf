"""Which lines of code the idle time belongs to."""
