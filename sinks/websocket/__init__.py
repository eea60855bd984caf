"""The HTTP port: the live page, its WebSocket stream, and plain routes."""
