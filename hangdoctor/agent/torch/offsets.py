"""Finds the memory offsets at which the taps can read tensors and options, by creating a few and searching them.

Wherever that is switched off, unchecked or ambiguous, the taps use torch's public attributes, which is slower.
"""

import contextlib
import os
import struct
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core

SWITCH = "HANGDOCTOR_READ_IN_PLACE"
# docs/dev/agent.md says how to check another release.
CHECKED_RELEASES = {"2.4", "2.8", "2.11", "2.13", "2.16"}
_CPU, _CUDA = 0, 1  # c10::DeviceType
CHECKS_BY_DEVICE_TYPE = {_CPU: 0, _CUDA: 16}
"""The device types that may be read in place, and how many of their tensors must first agree with the public path.
CPU tensors are checked here, at start-up. Creating a CUDA tensor would initialise CUDA."""

_OPTIONS = ("Allreduce", "Broadcast", "ReduceScatter", "Reduce", "Gather", "Scatter", "AllreduceCoalesced")
_OPTIONS_SIZE, _TENSOR_SIZE = 64, 192
_PAYLOAD = object.__basicsize__
POINTER_SIZE = struct.calcsize("P")
_UNKNOWN = -1
_SCALAR_TYPES = {"uint8": 0, "float32": 6, "bfloat16": 15}
_SHAPES = ((13,), (3, 5, 7), (2, 1, 3, 1, 11))


def is_allowed(torch_version: str) -> bool:
    """A nightly or source build, such as 2.13.0a0+git1234, is not the release that was checked."""
    release, _, patch = torch_version.partition("+")[0].rpartition(".")
    return os.environ.get(SWITCH) != "0" and release in CHECKED_RELEASES and patch.isdecimal()


def pointer_at(address: int) -> int:
    """0 if that memory cannot be read."""
    return int.from_bytes(_core.peek(address, POINTER_SIZE), sys.byteorder)


def body_of(instance: object) -> int:
    """The address of the C++ object in an instance of a pybind11 class."""
    return pointer_at(id(instance) + _PAYLOAD)


def _offset(samples: Iterable[tuple[bytes, bytes]], alignment: int) -> int:
    """Each sample is some memory and the bytes to find in it. They must be at exactly one common offset."""
    found = [
        {at for at in range(0, len(memory), alignment) if memory.startswith(wanted, at)} for memory, wanted in samples
    ]
    common = set.intersection(*found) if found else set()
    return common.pop() if len(common) == 1 else _UNKNOWN


def _option_offset(options: Any, field: str, values: Iterable[object], form: str) -> int:
    samples = []
    for value in values if hasattr(options, field) else ():
        setattr(options, field, value)
        memory = _core.peek(body_of(options), _OPTIONS_SIZE)
        samples.append((memory, struct.pack(form, hash(getattr(options, field)))))
    return _offset(samples, struct.calcsize(form))


def learn_options(bindings: ModuleType) -> None:
    if not is_allowed(str(sys.modules["torch"].__version__)):
        return
    for name in _OPTIONS:
        with contextlib.suppress(AttributeError, TypeError, struct.error):  # a release that has changed it
            options, ops = getattr(bindings, f"{name}Options")(), bindings.ReduceOp
            root_at = _option_offset(options, "rootRank", (0x1234567, 0x7654321), "q")
            reduce_op_at = _option_offset(options, "reduceOp", (ops.MAX, ops.PRODUCT, ops.BXOR, ops.SUM), "B")
            async_at = _option_offset(options, "asyncOp", (False, True, False), "B")
            _core.set_options_offsets(type(options), root_at, reduce_op_at, async_at)


def _summary(elements: int, scalar_type: int) -> bytes:
    """`struct tensor_summary` of a CPU tensor."""
    return struct.pack("qHBb?", elements, scalar_type, _CPU, -1, True)


def learn_tensors(torch: ModuleType) -> None:
    if not is_allowed(str(torch.__version__)):
        return
    with contextlib.suppress(AttributeError, RuntimeError), torch._C.DisableTorchFunction():
        with torch._C._DisableTorchDispatch():
            dtypes = (getattr(torch, name) for name in _SCALAR_TYPES)
            tensors = [torch.empty(s, dtype=dtype, device="cpu") for s, dtype in zip(_SHAPES, dtypes, strict=True)]
        heads = [_core.peek(id(tensor), _PAYLOAD + 16) for tensor in tensors]
        bodies = [_core.peek(tensor._cdata, _TENSOR_SIZE) for tensor in tensors]
        wanted = (
            (heads, [struct.pack("P", tensor._cdata) for tensor in tensors]),
            (bodies, [struct.pack(f"{1 + len(shape)}q", len(shape), *shape) for shape in _SHAPES]),
            (bodies, [_summary(t.numel(), n) for t, n in zip(tensors, _SCALAR_TYPES.values(), strict=True)]),
        )
        body_at, sizes_at, summary_at = (_offset(zip(*pair, strict=True), 8) for pair in wanted)
        if _UNKNOWN not in (body_at, sizes_at, summary_at):
            _core.set_tensor_offsets(torch.Tensor, body_at, sizes_at, summary_at, CHECKS_BY_DEVICE_TYPE)
