"""What was recorded, in memory or in the store, and the summary of a selection of it."""
