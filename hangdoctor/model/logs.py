"""What a job's logs say."""

from msgspec import Struct


class Logs(Struct, omit_defaults=True):
    pass
