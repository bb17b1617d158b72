"""The names of the files in a job's folder. One listing serves every reader in a tick of the coordinator."""

import os
from pathlib import Path


class FolderListing:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._names: list[str] = []
        self._by_suffix: dict[str, frozenset[str]] = {}
        self.has_changed = True
        """Between the last two calls of `refresh`."""

    def refresh(self) -> "FolderListing":
        try:
            names = os.listdir(self._folder)
        except OSError:
            names = []
        self.has_changed = names != self._names
        if self.has_changed:
            self._names, self._by_suffix = names, {}
        return self

    def ending_in(self, suffix: str) -> frozenset[str]:
        if suffix not in self._by_suffix:
            self._by_suffix[suffix] = frozenset(name for name in self._names if name.endswith(suffix))
        return self._by_suffix[suffix]
