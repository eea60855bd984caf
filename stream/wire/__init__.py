"""The formats that both ends of a WebSocket or of a broker must agree on."""
