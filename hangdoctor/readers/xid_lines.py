"""The lines that the NVIDIA driver writes to the kernel log."""

import re

_BUS = r"(?:PCI:)?(?P<bus>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?"
XID = re.compile(rf"(?:NVRM: |nvidia-nvswitch\d+: (?P<switch>S))Xid \({_BUS}\): (?P<code>\d{{1,9}}),? *(?P<text>.*)")
GPU_IDENTITY = re.compile(rf"NVRM: GPU at {_BUS}: (?P<uuid>GPU-[0-9a-f-]{{36}})")


def is_register_dump(line: re.Match[str]) -> bool:
    """After its first line, an NVSwitch error goes on with lines that hold only registers."""
    return bool(line["switch"]) and not line["text"].startswith(("Fatal", "Non-fatal"))
