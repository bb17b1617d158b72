"""What NCCL's RAS service says of a job's communicators."""

from msgspec import Struct


class RasReport(Struct, omit_defaults=True):
    nccl_version: str = ""
