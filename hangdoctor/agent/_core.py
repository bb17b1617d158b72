"""Stands in for the C core where that was not built. Python prefers the extension module of the same name."""

import sys

from hangdoctor.agent import guard

if sys.platform == "linux":
    _PROBLEM = (
        "the agent is off, since its C core was not built for this Python. Install a C compiler and Python's headers "
        "(such as gcc and python3-dev), then hangdoctor again with `pip install --force-reinstall --no-deps "
        "--no-cache-dir`. `hangdoctor attach` works without it"
    )
else:
    _PROBLEM = "the agent is off, since it needs Linux"

guard.warn(_PROBLEM)
raise ImportError(_PROBLEM)
