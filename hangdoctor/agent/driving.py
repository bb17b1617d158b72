"""Carries a job's identity and options from a driver to workers that inherit nothing from it."""

import json
import os
from typing import Any

from hangdoctor.agent import identity, membership, session
from hangdoctor.agent.marks import Marks
from hangdoctor.journal import places
from hangdoctor.journal.options import checked

_TICKET = "HANGDOCTOR_TICKET"
_SECRET_REQUIRED = "HANGDOCTOR_SECRET_REQUIRED"
_LAYERS = ("HANGDOCTOR_KEYWORDS", "HANGDOCTOR_FLAGS")
# Whoever sees the cluster sees these. So not the secret, nor on_hang_exec, which often holds a token.
_HANDED_ON = ("stall_after", "out", "on_hang", "phase_budgets", "nccl_ras", "join", "job_id")


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={budget}" for name, budget in value.items())
    return str(value)


def _chosen() -> dict[str, str]:
    """The user's options, as the environment would give them. A flag beats a keyword, which beats a variable."""
    chosen = {name: value for name in _HANDED_ON if (value := os.environ.get(f"HANGDOCTOR_{name.upper()}"))}
    for layer in _LAYERS:
        for name, value in json.loads(os.environ.get(layer) or "{}").items():
            earlier = f"{chosen[name]}," if name == "phase_budgets" and name in chosen else ""
            chosen |= {name: earlier + _as_text(value)} if name in _HANDED_ON else {}
    return chosen


def _machine() -> str:
    """Equal where a pid means the same process."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"


def drive(marks: Marks, title: str, join: str) -> dict[str, str]:
    if not membership.take_part() or (current := session.current) is None:
        return {}
    variables = _issue_ticket(current, join) if join else {}
    if current.facts.get("rank") is None and not current.facts.get("title"):
        marks.identify(title, None, None, False)
    return variables


def _issue_ticket(current: session.Session, join: str) -> dict[str, str]:
    chosen, machine = _chosen(), _machine()
    job_id = chosen.pop("job_id", f"{machine}-{os.path.basename(current.folder)}-{os.stat(current.folder).st_ino}")
    if chosen.get("join") == "auto":
        del chosen["join"]
    elif "/" in chosen.get("join", "") and "://" not in chosen["join"]:  # a bare path is for a launcher's nodes
        chosen["join"] = f"file://{os.path.abspath(chosen['join'])}"
    earlier = current.facts.get("options")
    meeting = checked(join=chosen.get("join", join), job_id=job_id)
    current.describe(options={**earlier, **meeting} if isinstance(earlier, dict) else meeting)
    # A worker's own directory may be a temporary one.
    chosen["out"] = os.path.abspath(chosen.get("out", "hangdoctor-out"))
    variables = {f"HANGDOCTOR_{name.upper()}": value for name, value in chosen.items()}
    variables |= {name: os.environ[name] for name in ("HANGDOCTOR_MARKERS",) if name in os.environ}
    if os.environ.get("HANGDOCTOR_SECRET") or os.environ.get(_SECRET_REQUIRED):
        variables[_SECRET_REQUIRED] = "1"
    ticket = json.dumps({"machine": machine, "folder": current.folder, "variables": variables})
    # A launcher may expand what looks like a variable.
    return {"HANGDOCTOR": "1", "HANGDOCTOR_JOB_ID": job_id, _TICKET: ticket.replace("$", "\\u0024")}


def _folder_name(ticket: dict[str, Any]) -> str:
    """Beside the driver, its own coordinator watches. Elsewhere each job has one of its own."""
    if ticket["machine"] == _machine() and ticket["folder"] in places.job_folders():
        return str(os.path.basename(ticket["folder"]))
    return identity.folder_name(ticket["machine"], ticket["folder"], os.environ.get("HANGDOCTOR_JOB_ID"))


def follow(join: str) -> None:
    # Taken out, since a job that this process starts by `hangdoctor run` is its own.
    if not (text := os.environ.pop(_TICKET, "")):
        return
    ticket = json.loads(text)
    for layer in _LAYERS:  # those of whoever started the cluster
        os.environ.pop(layer, None)
    os.environ.update({"HANGDOCTOR_JOIN": join, **ticket["variables"]})
    name = _folder_name(ticket)
    if (current := session.current) is None:
        os.environ[places.FOLDER_VARIABLE] = name  # the folder is made if this process ever takes part
    elif os.path.basename(current.folder) != name:
        current.move_to(places.make_job_folder(name))
        current.ensure_coordinator()
