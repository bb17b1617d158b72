"""Explains why the C core is missing. Where it was built, Python imports the extension module and not this file."""

import sys

from hangdoctor.agent import guard

if sys.platform != "linux":
    _PROBLEM = "the agent is off, because it needs Linux"
elif "t" in sys.abiflags:
    _PROBLEM = (
        "the agent is off, because it does not support free-threaded Python. Run the job with a standard Python build "
        "to use it. `hangdoctor analyze` still reads the job's logs and Flight Recorder dumps"
    )
else:
    _PROBLEM = (
        "the agent is off, because its C core was not built for this Python. Install a C compiler and Python's headers "
        "(such as gcc and python3-dev), then reinstall hangdoctor with `pip install --force-reinstall --no-deps "
        "--no-cache-dir <hangdoctor's folder or URL>`. `hangdoctor attach` works without it"
    )

guard.warn(_PROBLEM)
raise ImportError(_PROBLEM)
