"""What the CUDA driver and NVML say about a machine's GPUs."""
