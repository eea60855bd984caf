"""Links GPU work to its launch, op and annotation, and adds the derived spans. No I/O."""
