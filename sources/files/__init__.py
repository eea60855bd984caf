"""Chrome trace files as a source."""
