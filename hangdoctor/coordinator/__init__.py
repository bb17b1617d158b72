"""Watches a job's journals from outside, and decides when to collect and report."""
