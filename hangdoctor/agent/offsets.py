"""Finds where torch's tensors and options keep what the taps record, by making a few and looking.

What is not found in exactly one place is asked of torch at each call instead, which is slower.
"""

import contextlib
import struct
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core

_OPTIONS = ("Allreduce", "Broadcast", "ReduceScatter", "Reduce", "Gather", "Scatter", "AllreduceCoalesced")
_OPTIONS_SIZE, _TENSOR_SIZE = 64, 192
_PAYLOAD = object.__basicsize__
_UNKNOWN = -1
_SCALAR_TYPES = {"uint8": 0, "float32": 6, "bfloat16": 15}
_SHAPES = ((13,), (3, 5, 7), (2, 1, 3, 1, 11))


def _offset(samples: Iterable[tuple[bytes, bytes]], alignment: int) -> int:
    """Each sample is some memory, and what should stand in it."""
    found = [
        {at for at in range(0, len(memory), alignment) if memory.startswith(wanted, at)} for memory, wanted in samples
    ]
    common = set.intersection(*found) if found else set()
    return common.pop() if len(common) == 1 else _UNKNOWN


def _option_offset(options: Any, field: str, values: Iterable[object], form: str) -> int:
    samples = []
    for value in values if hasattr(options, field) else ():
        setattr(options, field, value)
        address = _core.peek(id(options) + _PAYLOAD, struct.calcsize("P"))  # pybind11's pointer to the C++ object
        memory = _core.peek(struct.unpack("P", address)[0], _OPTIONS_SIZE) if address else b""
        samples.append((memory, struct.pack(form, hash(getattr(options, field)))))
    return _offset(samples, struct.calcsize(form))


def learn_options(bindings: ModuleType) -> None:
    for name in _OPTIONS:
        with contextlib.suppress(AttributeError, TypeError, struct.error):  # a release that has changed it
            options, ops = getattr(bindings, f"{name}Options")(), bindings.ReduceOp
            root_at = _option_offset(options, "rootRank", (0x1234567, 0x7654321), "q")
            reduce_op_at = _option_offset(options, "reduceOp", (ops.MAX, ops.PRODUCT, ops.BXOR, ops.SUM), "B")
            _core.know_options(type(options), root_at, reduce_op_at)


def learn_tensors(torch: ModuleType) -> None:
    with contextlib.suppress(AttributeError, RuntimeError), torch._C.DisableTorchFunction():
        with torch._C._DisableTorchDispatch():
            dtypes = (getattr(torch, name) for name in _SCALAR_TYPES)
            tensors = [torch.empty(s, dtype=dtype, device="cpu") for s, dtype in zip(_SHAPES, dtypes, strict=True)]
        heads = [_core.peek(id(tensor), _PAYLOAD + 16) for tensor in tensors]
        bodies = [_core.peek(tensor._cdata, _TENSOR_SIZE) for tensor in tensors]
        wanted = (
            (heads, [struct.pack("P", tensor._cdata) for tensor in tensors]),
            (bodies, [struct.pack(f"{1 + len(shape)}q", len(shape), *shape) for shape in _SHAPES]),
            (bodies, [struct.pack("qH", t.numel(), n) for t, n in zip(tensors, _SCALAR_TYPES.values(), strict=True)]),
        )
        offsets = [_offset(zip(memories, values, strict=True), 8) for memories, values in wanted]
        if _UNKNOWN not in offsets:
            _core.know_tensors(torch.Tensor, *offsets)
