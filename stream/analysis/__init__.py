"""The answers: where the time went, why the GPU idled, and what is slow or stuck. No I/O."""
