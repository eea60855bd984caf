"""Simulated days with planted faults. Their imports are absolute, so another release runs them."""
