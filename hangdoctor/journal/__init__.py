"""The mapped file that the agent writes and the coordinator reads."""
