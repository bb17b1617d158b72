"""The GPUs and the network ports of a host."""

from msgspec import Struct


class Hardware(Struct, omit_defaults=True):
    host: str
