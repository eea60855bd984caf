"""What a host's agent and a hub share: the messages, and the connection to NATS."""
