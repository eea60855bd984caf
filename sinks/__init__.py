"""Where activities go: WebSocket viewers, Prometheus and Chrome trace files."""
