"""The demo runs from an installation outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest
from support.jobs import cli

CHECKOUT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_from_a_fresh_installation(tmp_path, source):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__", "hangdoctor-out")
    copy = shutil.copytree(CHECKOUT, tmp_path / "source", ignore=litter)
    if source == "wheel":  # by way of the sdist, which must be whole too
        run(sys.executable, "-m", "build", "--outdir", "dist", copy)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
            run("git", "-C", copy, *step)
        package = f"git+file://{copy}"

    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    shutil.rmtree(copy)
    # torch and the dependencies are borrowed. A path in a .pth file does not run that folder's own .pth files.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import hangdoctor; print(hangdoctor.__file__)").startswith(str(site))

    report = run(tmp_path / "env/bin/hangdoctor", "demo")
    assert "rank 2 never called all_reduce" in report and "swallowed_error.py:24 in serve" in report
    assert len(list(tmp_path.glob("hangdoctor-out/*.zip"))) == 1


def test_demo_cleans_up(tmp_path):
    done = cli("demo", "uneven-batches", "--out", tmp_path)
    assert done.returncode == 0 and "rank 2 issued barrier" in done.stdout
    assert not psutil.wait_procs(psutil.Process().children(recursive=True), timeout=30)[1]
    assert not list(Path(os.environ["HANGDOCTOR_TMPDIR"]).glob("*/*"))
