"""What the profiled model does: shapes, FLOPs and memory."""
