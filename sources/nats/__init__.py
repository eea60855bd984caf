"""The source of a hub: other hosts' streams, from NATS JetStream."""
