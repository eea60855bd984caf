"""The bundled workloads: one for a real GPU, and one simulated."""
