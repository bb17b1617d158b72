"""Builds the stand-in for libnvidia-ml, and sets what it answers. nvidia/nvml.c lists the settings."""

import importlib.metadata
import subprocess
from pathlib import Path

HEALTHY = {
    "busy": (87, 40),
    "memory": (20 << 30, 80 << 30),
    "milliwatts": (550_000, 700_000),
    "hot_capped_braked": (0, 0, 0),
    "pids": (),
    "ecc": (0,),
    "rows": (0, 0, 0, 0),
    "links": (1, 1, 1, 0),
    "crc": (0,),
    "xids": (),
}
SPINNING = {"busy": (100, 0), "milliwatts": (120_000, 700_000)}


def uuid(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


def bus(index):
    return f"0000:{0xA0 + index:02x}:00"


def build(folder):
    headers = importlib.metadata.distribution("nvidia-nvml-dev-cu12").locate_file("nvidia/nvml_dev/include")
    source, library = Path(__file__).with_name("nvidia") / "nvml.c", folder / "libnvidia-ml.so.1"
    flags = ["-shared", "-fPIC", "-Wall", "-Wmissing-prototypes", "-Werror"]
    subprocess.run(["cc", *flags, "-isystem", headers, source, "-o", library], check=True)
    return folder


class Driver:
    def __init__(self, folder, gpus):
        self.folder = folder
        self.set("driver", count=(gpus,))
        for index in range(gpus):
            self.set(index, minor=(gpus - 1 - index,), **HEALTHY)

    def set(self, owner, **settings):
        """None takes a setting away."""
        for name, numbers in settings.items():
            path, draft = self.folder / f"{owner}.{name}", self.folder / "draft"
            if numbers is None:
                path.unlink()
            else:
                draft.write_text(" ".join(map(str, numbers)))
                draft.rename(path)

    def block(self, owner, function=""):
        self.set(owner, **{f"blocks-{function}" if function else "blocks": ()})

    def is_registered(self, index):
        return (self.folder / f"{index}.registered").exists()
