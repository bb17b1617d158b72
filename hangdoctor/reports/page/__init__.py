"""The HTML report: its geometry in Python, and its markup in the templates beside it."""
