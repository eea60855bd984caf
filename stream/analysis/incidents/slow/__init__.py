"""Which steps and spans are slow: for their size, beyond the noise, and as no regular phase."""
