"""Child processes that link and analyse for an agent that has too much to do."""
