"""A pure function from a snapshot to a diagnosis."""
