"""Fuzzes the parsers. `scripts/fuzz` runs it, and tests/test_fuzz_findings.py replays what it found."""
