"""The bundle's members. docs/formats.md describes them."""

from msgspec import Struct

FORMAT = "hangdoctor-bundle"
VERSION = 1

MANIFEST = "manifest.json"
SNAPSHOT = "snapshot.json"
PROCESSES = "processes/"
DIAGNOSIS = "diagnosis.json"
SUMMARY = "summary.txt"
OUTPUT = "output.txt"


class Manifest(Struct):
    format: str
    version: int
    hangdoctor: str = ""
    created: str = ""
    processes: list[str] = []
