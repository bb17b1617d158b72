"""What logs show and what follows from it. Each file has `observe` for the facts, and `find` for a verdict."""
