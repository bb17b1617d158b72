"""`hangdoctor demo`."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from hangdoctor import demos
from hangdoctor.cli.common import Failure, out_option, require_linux, show

_FOLDER = Path(demos.__file__).parent
_NAMES = sorted(path.stem.replace("_", "-") for path in _FOLDER.glob("[a-z]*.py"))
_RANKS = 3
_STALL_AFTER_S = 3
_LIMIT_S = 180


def _run_job(script: Path, out: Path, log: Path) -> None:
    watch = [
        "-m",
        "hangdoctor",
        "run",
        f"--stall-after={_STALL_AFTER_S}",
        "--on-hang=kill",
        f"--out={out}",
        "--",
    ]
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={_RANKS}",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HANGDOCTOR_ON_HANG")}
    with log.open("wb") as errors:
        job = subprocess.Popen(
            [sys.executable, *watch, sys.executable, *launch, script.name],
            cwd=script.parent,
            env={**environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            stderr=errors,
        )
    try:
        job.wait(_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise Failure(f"the demo job got no verdict in {_LIMIT_S} s; please report it") from None
    finally:
        if job.poll() is None:
            job.terminate()
            job.wait()


@click.command()
@click.argument("name", type=click.Choice(_NAMES), default="swallowed-error")
@out_option
def demo(name: str, out: str) -> None:
    """Start a small gloo job that hangs, diagnose it and clean up. Needs torch, and no GPU."""
    require_linux("demo")
    if importlib.util.find_spec("torch") is None:
        raise Failure("the demo needs torch; install it with `pip install torch numpy`")
    from hangdoctor.analysis.diagnose import diagnose
    from hangdoctor.bundle.reader import read_bundle

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="hangdoctor-demo-") as folder:
        # A copy, so that its lines count as the user's own code.
        script = Path(shutil.copy(_FOLDER / f"{name.replace('-', '_')}.py", folder))
        story = script.read_text().split('"""')[1]
        click.echo(f"Starting {_RANKS} ranks. {story}\n", err=True)
        _run_job(script, Path(folder, "out"), log := Path(folder, "stderr"))
        written = next(Path(folder, "out").glob("*.zip"), None)
        if written is None:
            last = log.read_text(errors="replace").strip().splitlines()[-1:]
            raise Failure(f"the demo job ended with no verdict; its last words: {''.join(last)}")
        snapshot = read_bundle(written)
        try:
            os.makedirs(out, mode=0o700, exist_ok=True)
            bundle = Path(shutil.move(written, out))
        except OSError as error:
            raise Failure(f"cannot put the bundle in {out} ({error}); choose another --out") from None
    click.echo(err=True)
    show(diagnose(snapshot), snapshot, as_json=False, bundle=bundle)
