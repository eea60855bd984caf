"""Prints the path of the simulated libcupti, or with `cuda` that of the CUDA build's Python."""

import sys

from . import build_cuda, build_standin

print(build_cuda().python if sys.argv[1:] == ["cuda"] else build_standin())
