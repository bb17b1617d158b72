"""`report` and `explain`, with no browser."""

import errno
import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from markdown_it import MarkdownIt
from support.report_cases import CASES, HOSTILE, SMALL_CASES, hung, invoke, placed, ring, save, slow, written
from support.simulator import DEVICE_FAULTS, HALTS, SLIPS, START_NS, Plan, simulate

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.overview import overview_of
from hangdoctor.model.blame import Blame
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.diagnosis import Kind
from hangdoctor.model.progress import Counters
from hangdoctor.model.snapshot import Gap, Snapshot
from hangdoctor.reports.markdown import render_markdown
from hangdoctor.reports.page.plots import plots
from hangdoctor.reports.page.render import render_html
from hangdoctor.reports.stacks import merge_stacks

CHECKOUT = Path(__file__).parent.parent


def overview(snapshot):
    return overview_of(snapshot, diagnose(snapshot))


@pytest.mark.parametrize("fault", [None, *HALTS, *SLIPS, *DEVICE_FAULTS])
def test_pictures_hold_every_rank_and_blame_only_whom_the_diagnosis_does(fault):
    for seed in range(12):
        on_device = fault in DEVICE_FAULTS or seed % 2 == 0
        plan = Plan(2, 1 + seed % 5, 3, 2, fault, seed, on_device, on_device, missing_share=0.2 * (seed % 3 == 0))
        snapshot = placed(simulate(plan)[0], per_host=2)
        diagnosis = diagnose(snapshot)
        found = overview_of(snapshot, diagnosis)
        culprits = {rank for finding in diagnosis.findings for rank in finding.culprits}
        parties = found.waits.parties
        assert sum(party.size for party in parties if party.part == "culprit") == len(culprits)
        assert sum(party.size for party in parties if party.part != "unseen") == len(snapshot.ranks)
        assert len(parties) <= 16
        assert ('class="badge"' in render_html(diagnosis, snapshot, found)) == bool(culprits)


def test_victims_of_victims_stand_further_back():
    parties = overview(CASES["4096 ranks"]()).waits.parties
    assert [(party.depth, party.size) for party in parties] == [(0, 1), (1, 63), (1, 7), (2, 441), (3, 3584)]


@pytest.mark.parametrize("size", [2, 3])
def test_a_cycle_is_drawn_closed_and_blames_nobody(size):
    picture = overview(ring(size)).waits
    drawn = {(picture.parties[arrow.source].who, picture.parties[arrow.target].who) for arrow in picture.arrows}
    assert drawn == {(f"rank {rank}", f"rank {(rank + 1) % size}") for rank in range(size)}
    assert {party.part for party in picture.parties} == {"waiting"}


def test_what_is_not_on_record_is_not_called_never_issued():
    snapshot = hung(4)
    (culprit,) = diagnose(snapshot).findings[0].culprits
    unseen, wrapped, _ = (process for process in snapshot.processes if process.rank != culprit)
    snapshot.processes.remove(unseen)
    del wrapped.operations[:-1]
    rows = {row.who: [cell.state for cell in row.cells[:3]] for row in overview(snapshot).lineups[0].rows}
    assert rows[f"rank {culprit}"] == ["finished"] * 2 + ["never issued"]
    assert rows[f"rank {wrapped.rank}"] == ["reached"] * 2 + ["waiting"]
    assert rows[f"rank {unseen.rank}"] == ["unknown"] * 3


def test_step_time_ignores_a_reading_from_before_any_step_was_timed():
    snapshot = slow()
    snapshot.processes[0].history.insert(0, Counters(START_NS - 1, steps=1))
    snapshot.processes[0].history[1].steps = 2
    (plot,) = (plot for plot in plots(snapshot, diagnose(snapshot)) if "between steps" in plot.title)
    assert float(plot.y_ticks[-1][1]) < 1


def test_a_possible_culprit_is_only_called_a_suspect():
    diagnosis = diagnose(snapshot := hung())
    diagnosis.findings[0].confidence = "possible"
    found = overview_of(snapshot, diagnosis)
    page, markdown = render_html(diagnosis, snapshot, found), render_markdown(diagnosis, snapshot, found)
    assert ">suspect<" in page and ">culprit<" not in page and "(suspect)" in markdown and "(culprit)" not in markdown


def test_processes_with_no_rank_share_a_stack_too():
    snapshot = hung(4, fault=None)
    for process in snapshot.processes:
        process.rank, process.stacks = None, snapshot.processes[0].stacks
    assert [stack.size for stack in merge_stacks(snapshot, Blame([]), full=False)] == [4]


def test_evidence_of_a_new_kind_is_shown():
    class Later(Snapshot):
        timeouts: list[dict[str, str]] = msgspec.field(default_factory=list)

    snapshot = Later([], timeouts=[{"op_type": "ALLREDUCE"}])
    for render in (render_html, render_markdown):
        assert "op type: ALLREDUCE" in render(diagnose(snapshot), snapshot, overview(snapshot))


def outside_fences(markdown):
    return {token.content for token in MarkdownIt().parse(markdown) if token.type != "fence"}


def test_markdown_keeps_all_text_from_the_job_in_fences(tmp_path):
    text = written(tmp_path, CASES["hostile"](), ".md").read_text()
    assert "@octocat" in text and all(line.isprintable() for line in text.split("\n"))
    loose = " ".join(outside_fences(text))
    assert "Whole stacks" in loose and not any(mark in loose for mark in ("@", "#", "script", "x.html", "```"))


@pytest.mark.parametrize("case", SMALL_CASES)
def test_markdown_has_the_verdict_and_the_environment(tmp_path, case):
    text = written(tmp_path, snapshot := CASES[case](), ".md").read_text()
    assert f"## Diagnosis by hangdoctor: {diagnose(snapshot).state}" in text and "### Environment" in text


def test_markdown_fits_an_issue_and_tells_whose_version_differs(tmp_path):
    snapshot = hung(8, 1, 8)
    for process in snapshot.processes:
        process.versions = {"torch": "2.12.0" if process.rank == 5 else "2.13.0"}
        process.environment = {f"NCCL_{number}": "x" * 300 for number in range(200)}
        process.stacks.append(Stack(2, (Frame("/app/" + "\u8a13" * 400, process.rank, "f"),) * 50, "side"))
    snapshot.gaps = [Gap(str(number), "why " * 2000) for number in range(200)]
    text = written(tmp_path, snapshot, ".md").read_text()
    assert len(text.encode()) < 65_536 and "cut short" in text
    assert "2.12.0 (rank 5)" in text and "64 x H100" in text and "580.65" in text
    assert text.count("<details>") == " ".join(t.content for t in MarkdownIt().parse(text)).count("</details>")


@pytest.mark.parametrize("case", SMALL_CASES)
def test_trace_is_strict_json_whose_slices_never_overlap(tmp_path, case):
    snapshot = CASES[case]()
    events = json.loads(written(tmp_path, snapshot, ".json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert len(names) == len({event["pid"] for event in events}) == 1 + len(snapshot.processes)
    culprits = [rank for finding in diagnose(snapshot).findings for rank in finding.culprits]
    assert [int(name.split()[1].rstrip(",")) for name in names if name.endswith(", culprit]")] == culprits
    assert all(event["name"].isprintable() and event.get("ts", 0) >= 0 for event in events)
    slices = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    assert len(slices) >= sum(len(process.operations) for process in snapshot.processes)
    assert all(one[0] != other[0] or one[1] + one[2] <= other[1] for one, other in pairwise(slices))


def test_a_dump_has_no_time_of_its_own_to_draw(tmp_path):
    snapshot = CASES["dumps"]()
    events = json.loads(written(tmp_path, snapshot, ".json").read_text())["traceEvents"]
    assert max(event["dur"] for event in events if "[issued]" in event["name"]) < 5e6
    assert not plots(snapshot, diagnose(snapshot))


def test_a_blocked_operation_lasts_until_the_snapshot(tmp_path):
    events = json.loads(written(tmp_path, ring(), ".json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event["name"] == "recv #1 [blocked]"] == [100e6, 100e6]


@pytest.mark.parametrize(
    ("source", "target", "status", "words"),
    [
        ("in/a.zip", "x.pdf", 2, "end it in .html"),
        ("in/a.zip", "in/a.zip", 1, "part of the input"),
        ("in/a.zip", "link.md", 1, "part of the input"),
        ("in", "in/rank0.json", 1, "part of the input"),
        ("in/a.zip", "other.zip", 1, "only evidence"),
        ("in/a.zip", "none/x.md", 1, "make it"),
        ("in/a.zip", "folder.html", 1, "not a plain file"),
        ("gone.zip", "earlier.md", 1, "gone.zip"),
        ("other.zip", "earlier.md", 1, "other.zip"),
        ("in/a.zip", "\x1b[2J.pdf", 2, "\\x1b"),
    ],
)
def test_bad_usage_loses_nothing(tmp_path, source, target, status, words):
    for folder in ("in", "folder.html"):
        (tmp_path / folder).mkdir()
    (tmp_path / "link.md").symlink_to(save(tmp_path / "in/a.zip", hung()))
    for name in ("in/rank0.json", "other.zip", "earlier.md"):
        (tmp_path / name).write_bytes(b"PK\3\4")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, done = contents(), invoke("report", tmp_path / source, "-o", tmp_path / target)
    assert done.exit_code == status and words in done.output and contents() == before


def test_a_full_disk_leaves_the_earlier_report(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (target := written(tmp_path, hung(), ".md")).read_bytes()
    other = save(tmp_path / "other.zip", ring())
    monkeypatch.setattr(os, "fsync", fail)
    done = invoke("report", other, "-o", target)
    assert done.exit_code == 1 and "No space left" in done.output
    assert target.read_bytes() == before and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("suffix", [".html", ".md", ".json"])
def test_an_earlier_report_among_the_inputs_is_replaced(tmp_path, suffix):
    target = written(tmp_path, hung(), suffix)
    save(tmp_path / "job.zip", ring())
    assert invoke("report", tmp_path, "-o", target).exit_code == 0 and "wait for each other" in target.read_text()


@pytest.mark.parametrize("suffix", [".html", ".md", ".json", ".zip"])
def test_a_real_bundle_needs_neither_torch_nor_the_core(tmp_path, suffix):
    program = (
        "import sys; sys.modules.update({'torch': None, 'hangdoctor.agent._core': None})\n"
        "from hangdoctor.cli.main import main; main()"
    )
    arguments = ["report", CHECKOUT / "tests/fixtures/bundle-v1.zip", "--anonymize", "-o", tmp_path / f"x{suffix}"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, timeout=120)
    assert (tmp_path / f"x{suffix}").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kind", get_args(Kind))
def test_explain_prints_the_docs(kind):
    text = invoke("explain", kind).output
    assert text.startswith(f"## {kind}\n") and text.count("**Usual causes**") == text.count("**Fixes**") == 1
    assert text in (CHECKOUT / "docs/kinds.md").read_text()
    assert text.splitlines()[2] in invoke("explain").output


def test_the_docs_page_is_a_copy_of_the_shipped_text():
    assert (CHECKOUT / "docs/kinds.md").read_text() == (CHECKOUT / "hangdoctor/reports/kinds.md").read_text()


def test_explain_names_the_kinds_when_given_another_word():
    done = invoke("explain", HOSTILE)
    assert done.exit_code == 2 and "straggler" in done.output and "\x1b" not in done.output
