"""Publishes this host's stream to NATS JetStream."""
