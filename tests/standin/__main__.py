"""Prints the path of a built stand-in, for the benchmarks."""

from . import build_standin

print(build_standin())
