"""One module for each command. It defines a click command of its own name."""
