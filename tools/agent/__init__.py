"""Wires a source to the sinks, and claims what an agent needs from the machine."""
