"""Runs inside the job. Loads only the standard library and the C core."""
