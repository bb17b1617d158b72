"""Evidence from live processes, one source a file."""
