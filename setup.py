"""Builds the C core, NCCL's profiler plugin and the dump scanner. Installs the start-up hook and the examples."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

HOOK = "hangdoctor.pth"
DIGEST = "hangdoctor/journal/native/digest.h"  # both libraries include it
LAYOUT = "hangdoctor/journal/layout.py"
LAYOUT_GENERATOR = "hangdoctor/journal/native/generate_layout.py"
FEWER_PAGES = ("-fno-jump-tables", "-fno-plt")  # each is one more page that a call with cold caches would touch


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is made from install_lib and ignores build_lib.
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(target)
        self.copy_file(HOOK, str(Path(target, HOOK)))
        if not self.editable_mode:
            self.mkpath(examples := str(Path(target, "hangdoctor", "examples")))
            for script in (path for path in Path("examples").iterdir() if path.suffix in (".py", ".c", ".h")):
                self.copy_file(str(script), examples)


class BuildCoreIfPossible(build_ext):
    def run(self) -> None:
        # `attach` and `analyze` need no core, so a user's install goes on without it. A developer's build must fail.
        for extension in self.extensions:
            extension.optional = not (self.inplace or self.editable_mode)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        self.mkpath(self.build_temp)
        Path(self.build_temp, "layout.h").write_text(runpy.run_path(LAYOUT_GENERATOR)["header"]())
        extension.include_dirs.insert(0, self.build_temp)
        super().build_extension(extension)


def library(name: str, folders: str, *link_flags: str) -> Extension:
    sources, headers = (sorted(map(str, Path("hangdoctor").glob(f"{folders}/*.{suffix}"))) for suffix in "ch")
    return Extension(
        name,
        sources=sources,
        depends=[*headers, DIGEST, LAYOUT, LAYOUT_GENERATOR],
        extra_compile_args=[*FEWER_PAGES, "-std=gnu11", "-O2", "-fvisibility=hidden", "-Wall", "-Wextra"],
        extra_link_args=list(link_flags),
        libraries=["pthread", "dl"],
    )


core = library("hangdoctor.agent._core", "*/native")
# NCCL loads this one, and Python never does. NCCL closes it with its last communicator, but its handlers must stay.
nccl_profiler = library("hangdoctor.journal.nccl._profiler", "journal/nccl/native", "-Wl,-z,nodelete")
dump_repeats = library("hangdoctor.readers.flight_recorder._repeats", "readers/flight_recorder/native")

setup(
    ext_modules=[core, nccl_profiler, dump_repeats] if sys.platform == "linux" else [],
    cmdclass={"build_py": BuildWithHook, "build_ext": BuildCoreIfPossible},
)
