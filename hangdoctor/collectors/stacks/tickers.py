"""Recognises a thread that only logs or sends heartbeats, by its source code.

From outside, such a thread looks the same as one that polls and then delivers a result. So its function must consist of
calls that are known to wake no thread and to issue no collective. Any other call may do either.
"""

import ast
import functools
import re
import warnings
from collections.abc import Iterator

from hangdoctor.collectors.stacks.source_lines import read_lines
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.layers import is_own_code

_HARMLESS_CALL = re.compile(
    r"print|open|range|len|str|repr|int|float|round|min|max|sleep|monotonic|perf_counter|time(\.\w+)?|itertools\.count"
    r"|([\w.]+\.)?(?i:_*log(ger|ging)?)\.(debug|info|warning|error|exception|critical|log)|sys\.std(out|err)\.\w+"
    r"|os\.(getpid|getloadavg|utime|path\.\w+)|(pathlib\.)?Path|.+\.(touch|write_text|is_set|isoformat|strftime)"
    r"|(datetime\.)+now|json\.dumps|psutil\.\w+|torch\.cuda\.(max_)?memory_\w+|(contextlib\.)?suppress"
    r"|requests\.(get|head|post|put)|(urllib\.request\.)?urlopen|(dist|torch\.distributed)\.get_rank"
)
_STANDARD_STREAMS = ("sys.stdout", "sys.stderr")
_TICK = re.compile(r"\bsleep\(|\.wait\(")
_MAY_RUN_OTHER_CODE = (ast.Raise, ast.Assert, ast.Yield, ast.YieldFrom, ast.Await, ast.Delete)


def _open_files(function: ast.FunctionDef) -> set[str]:
    items = (node for node in ast.walk(function) if isinstance(node, ast.withitem))
    return {ast.unparse(item.optional_vars) for item in items if item.optional_vars}


def _is_harmless_call(call: ast.Call, files: set[str]) -> bool:
    name = ast.unparse(call.func)
    receiver, _, method = name.rpartition(".")
    if method == "wait":
        return bool(call.args or call.keywords)
    # Any other file may be a pipe that another thread reads.
    targets = {ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "file"}
    is_known = bool(_HARMLESS_CALL.fullmatch(name)) or (receiver in files and method in ("write", "flush"))
    return is_known and targets <= {*files, *_STANDARD_STREAMS}


def _implicit_calls(node: ast.AST) -> Iterator[ast.expr]:
    """What a `with` enters may be a lock, and what a `for` iterates may be a generator."""
    if isinstance(node, ast.withitem):
        yield node.context_expr
    elif isinstance(node, ast.For | ast.comprehension):
        yield node.iter


def _is_harmless(function: ast.FunctionDef, others: dict[str, ast.FunctionDef]) -> bool:
    """It may call `others` if they are harmless too."""
    files, others = _open_files(function), {name: other for name, other in others.items() if other is not function}
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}

    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            is_harmless = _is_harmless(others[name], others) if name in others else _is_harmless_call(node, files)
            return is_harmless and name not in parameters
        is_plain = all(isinstance(v, ast.Call) and ast.unparse(v.func) not in others for v in _implicit_calls(node))
        return is_plain and not isinstance(node, _MAY_RUN_OTHER_CODE)

    return not function.decorator_list and all(map(is_allowed, ast.walk(function)))


@functools.lru_cache(maxsize=64)
def _is_in_harmless_function(lines: tuple[str, ...], frame: Frame) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse("\n".join(lines))
    except (SyntaxError, RecursionError):
        return False
    named = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == frame.function)
    own = next((node for node in named if node.lineno <= frame.line <= (node.end_lineno or 0)), None)
    others = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    return own is not None and _is_harmless(own, others)


def only_ticks(pid: int, stack: Stack) -> bool:
    """It must also be between two ticks now, because it holds a lock while it logs."""
    frames = [frame for frame in stack.frames if not frame.file.endswith("/threading.py")]
    if not frames or stack.frames[-1].function != "_bootstrap" or not all(map(is_own_code, frames)):
        return False
    innermost = frames[0]
    line = read_lines(pid, innermost)[innermost.line - 1 : innermost.line]
    is_between_ticks = bool(_TICK.search("".join(line)))
    return is_between_ticks and all(_is_in_harmless_function(read_lines(pid, frame), frame) for frame in frames)
