"""What `prove` runs: vLLM with two ranks, healthy and with each fault, at hangdoctor's default settings."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from hangdoctor.collectors.deadline import wait_until
from hangdoctor.monitor.actions import end_processes

BIN = Path(sys.executable).parent
LAYOUTS = {"tp": "--tensor-parallel-size=2", "pp": "--pipeline-parallel-size=2"}
PROMPTS = ["w1 w2 w3", "w400 w17", " ".join(f"w{n}" for n in range(200))]
WITHIN_S = 20
UPDATE_BUDGET_S = 40
# On a CPU, 0.8 falls back to that engine. The proof for SGLang imports this file without vLLM.
IS_V0 = any(found.version.startswith("0.8.") for found in distributions(name="vllm"))
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
failures = 0


def check(what: str, holds: object, detail: str = "") -> None:
    global failures
    failures += not holds
    print(f"{'ok' if holds else 'FAILED':8}{what}{detail and ': '}{detail}", flush=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    def __init__(self, model: str, layout: str, watched: bool) -> None:
        self.model, self.layout, self.folder = model, layout, Path(tempfile.mkdtemp(prefix=f"vllm-{layout}-"))
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        command = [str(BIN / "vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}", LAYOUTS[layout]]
        command += ["--enforce-eager", "--dtype=float32", "--max-model-len=4096", "--max-num-seqs=8"]
        command += ["--worker-extension-cls=blocking_worker.Extension"]
        command += [] if IS_V0 else ["--kv-cache-memory-bytes=268435456"]
        run = [str(BIN / "hangdoctor"), "run", f"--phase-budget=weight update={UPDATE_BUDGET_S}", "--"]
        variables = {"BLOCK_FOLDER": str(self.folder), "PYTHONPATH": str(Path(__file__).parent)}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*run, *command] if watched else command,
                cwd=self.folder,
                env={**os.environ, **variables, "VLLM_SERVER_DEV_MODE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._seen: set[Path] = set()

    def is_up(self) -> bool:
        assert self.process.poll() is None, f"the server ended; see {self.folder}/log"
        with contextlib.suppress(OSError):
            return bool(_open(f"{self.url}/health", timeout=2).status == 200)
        time.sleep(1)
        return False

    def post(self, path: str, body: object = None) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body or {}).encode(), headers)
        return bytes(_open(request, timeout=300).read())

    def begin_update(self, blocked_rank: int) -> None:
        def update() -> None:
            with contextlib.suppress(OSError):
                self.post("collective_rpc", {"method": "update_weight"})

        (self.folder / f"block-update-{blocked_rank}").touch()
        threading.Thread(target=update, daemon=True).start()

    def complete(self, prompt: str, tokens: int = 24, stream: bool = False) -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": stream}
        answer = self.post("v1/completions", {**body, "model": self.model})
        return "" if stream else str(json.loads(answer)["choices"][0]["text"])

    @contextlib.contextmanager
    def under_load(self) -> Iterator[list[int]]:
        over, answered = threading.Event(), []

        def client(number: int) -> None:
            with contextlib.suppress(Exception):
                while not over.is_set():
                    self.complete(PROMPTS[number % len(PROMPTS)], 40, stream=number % 2 == 0)
                    answered.append(number)

        for number in range(4):
            threading.Thread(target=client, args=(number,), daemon=True).start()
        try:
            yield answered
        finally:
            over.set()

    def worker(self, rank: int) -> psutil.Process:
        return psutil.Process(int((self.folder / f"pid-{rank}").read_text()))

    @property
    def said(self) -> list[str]:
        return [
            line for line in (self.folder / "log").read_text(errors="replace").splitlines() if "hangdoctor:" in line
        ]

    def expect(self, what: str, kinds: tuple[str, ...], rank: int, cause: Callable[[], object]) -> None:
        def fresh() -> set[Path]:
            return set(self.folder.glob("hangdoctor-out/*.zip")) - self._seen

        began = time.time()
        cause()
        if not wait_until(lambda: bool(fresh()), 3 * WITHIN_S):
            return check(f"{self.layout}: {what}", False, f"no bundle in {self.folder}")
        bundle = min(fresh(), key=os.path.getmtime)
        self._seen.add(bundle)
        took_s = bundle.stat().st_mtime - began
        return judge(f"{self.layout}: {what}, in {took_s:.1f} s", ["analyze", str(bundle)], kinds, rank, took_s)

    def await_recovery(self, count: int) -> None:
        has_recovered = wait_until(lambda: sum("has recovered" in line for line in self.said) == count, 30)
        check(f"{self.layout}: the recovery is seen", has_recovered)


def judge(what: str, arguments: list[str], kinds: tuple[str, ...], rank: int, took_s: float = 0) -> None:
    done = subprocess.run([BIN / "hangdoctor", *arguments, "--json"], capture_output=True, text=True, timeout=120)
    findings = json.loads(done.stdout)["findings"]
    is_right = len(findings) == 1 and findings[0]["kind"] in kinds and findings[0]["culprits"] == [rank]
    check(what, is_right and took_s <= WITHIN_S, "; ".join(f"[{f['kind']}] {f['headline']}" for f in findings))


@contextlib.contextmanager
def serving(model: str, layout: str, watched: bool) -> Iterator[Server]:
    server = Server(model, layout, watched)
    try:
        assert wait_until(server.is_up, 600), f"the server did not come up; see {server.folder}/log"
        yield server
    finally:
        end_processes([server.process.pid])


def without_agent(model: str, layout: str) -> list[str]:
    with serving(model, layout, watched=False) as server:
        texts, out = [server.complete(prompt) for prompt in PROMPTS], f"--out={server.folder}"
        with server.under_load():
            time.sleep(2)
            server.worker(1).suspend()
            judge(f"{layout}: cold attach, frozen worker", ["attach", str(server.process.pid), out], ("frozen",), 1)
            server.worker(1).resume()
            time.sleep(2)
            (server.folder / "block-1").touch()
            watch = ["watch", str(server.process.pid), f"--metrics={server.url}", "--once", out]
            judge(f"{layout}: watch, blocked worker", watch, ("absent", "stall"), 1)
        return texts


def with_agent(model: str, layout: str, texts: list[str] | None, is_brief: bool) -> None:
    with serving(model, layout, watched=True) as server:
        answers = [server.complete(prompt) for prompt in PROMPTS]
        if texts:
            check(f"{layout}: tokens are unchanged", answers == texts)
        if not is_brief:
            time.sleep(120)
            check(f"{layout}: two idle minutes raise nothing", not server.said, "; ".join(server.said))
        with server.under_load() as answered:
            time.sleep(5 if is_brief else 60)
            said = [line for line in server.said if "straggler:" not in line]
            check(f"{layout}: {len(answered)} requests of load raise nothing", answered and not said, "; ".join(said))
            server.expect("frozen worker", ("frozen",), 1, server.worker(1).suspend)
            server.worker(1).resume()
            server.await_recovery(1)
            server.expect("worker 1 blocked in a step", ("absent", "stall"), 1, (server.folder / "block-1").touch)
            (server.folder / "block-1").unlink()
            server.await_recovery(2)
            server.expect("killed worker", ("exited",), 1, server.worker(1).kill)
    # A new server, since a wait that the job has come through raises the default threshold.
    with serving(model, layout, watched=True) as server, server.under_load():
        time.sleep(5)
        server.expect("worker 0 blocked in a step", ("absent", "stall"), 0, (server.folder / "block-0").touch)
    # The blocked workers poll for a file, as a healthy one may. This one cannot wake, so it is reported sooner.
    with serving(model, layout, watched=True) as server, server.under_load() as answered:
        assert wait_until(lambda: len(answered) >= 40, 120)  # for a thousand collectives
        server.expect("worker 1 asleep in a step", ("absent", "stall"), 1, (server.folder / "sleep-1").touch)


def with_maintenance(model: str, layout: str) -> None:
    """Each holds up the clients' requests for twice the threshold."""
    with serving(model, layout, watched=True) as server, server.under_load() as answered:

        def hold(what: str, begin: Callable[[], object], end: Callable[[], object]) -> None:
            begin()
            time.sleep(5)
            before = len(answered)
            time.sleep(25)
            was_held = len(answered) == before
            end()
            goes_on = wait_until(lambda: len(answered) > before, 60)
            said = [line for line in server.said if "straggler:" not in line]
            check(f"{layout}: {what} raises nothing", was_held and goes_on and not said, "; ".join(said))

        assert wait_until(lambda: bool(answered), 120)
        hold("a pause", lambda: server.post("pause?mode=keep&clear_cache=false"), lambda: server.post("resume"))
        hold("sleep", lambda: server.post("sleep?level=0&mode=keep"), lambda: server.post("wake_up"))
        hold("a slow weight update", lambda: server.begin_update(1), (server.folder / "block-update-1").unlink)
        server.post("pause?mode=keep&clear_cache=false")
        server.begin_update(1)
        time.sleep(UPDATE_BUDGET_S - 5)
        check(f"{layout}: a weight update has its whole timeout", not any(server.folder.glob("hangdoctor-out/*.zip")))
        server.expect("worker 1 blocked in a weight update", ("absent", "stall"), 1, lambda: None)
        check(f"{layout}: the report names the update", "weight update" in (server.folder / "log").read_text())


def main(model: str, *chosen: str) -> int:
    """`faults` leaves out the run with no agent and the long healthy spells. `weights` runs only `with_maintenance`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if unknown := set(chosen) - {"faults", "tp", *(() if IS_V0 else ("pp", "weights"))}:
        sys.exit(f"there is no scenario {', '.join(unknown)} for vLLM {version('vllm')}; see the top of `prove`")
    for layout in [layout for layout in LAYOUTS if layout in chosen] or (["tp"] if IS_V0 else LAYOUTS):
        is_brief = "faults" in chosen
        if "weights" not in chosen:
            with_agent(model, layout, None if is_brief else without_agent(model, layout), is_brief)
        if "weights" in chosen or not (is_brief or IS_V0):
            with_maintenance(model, layout)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
