"""The templates and texts are in the wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent


def test_reports_from_the_wheel_alone(tmp_path):
    def run(*arguments, **options):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__", "tests")
    run("-m", "build", "--outdir", "dist", shutil.copytree(CHECKOUT, tmp_path / "source", ignore=litter))
    (wheel,) = tmp_path.glob("dist/*.whl")
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    env = {**os.environ, "PYTHONPATH": str(site)}
    assert run("-c", "import hangdoctor; print(hangdoctor.__file__)", env=env).startswith(str(site))
    assert "Usual causes" in run("-m", "hangdoctor", "explain", "absent", env=env)
    run("-m", "hangdoctor", "report", CHECKOUT / "tests/fixtures/bundle-v1.zip", "-o", "x.html", env=env)
    assert "prefers-color-scheme" in (tmp_path / "x.html").read_text()
