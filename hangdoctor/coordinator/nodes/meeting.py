"""Whether a job spans nodes, and where they meet. The launcher's own variables tell, unless the user does."""

import hashlib
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.nodes.courier import DIRECTORY, STORE
from hangdoctor.coordinator.settings import Settings
from hangdoctor.model.exchange import Meeting

SECRET_VARIABLE = "HANGDOCTOR_SECRET"
_SHORTEST_SECRET = 16
_RANKS_A_SECOND = 4096  # the larger the job, the less often each node speaks
_REGISTERED_S = 3.0


class Site(NamedTuple):
    """What one node knows of the launch."""

    environment: Mapping[str, str]
    ranks: tuple[int, ...]
    world_size: int
    rendezvous: str
    age_s: float
    started_ns: int = 0
    is_starting: bool = False
    """None of its ranks has a process group yet."""

    def number(self, variable: str) -> int | None:
        value = self.environment.get(variable, "")
        return int(value) if value.isdecimal() else None


def site_of(watch: JobWatch) -> Site:
    ranks = [tracked.identity for tracked in watch.ranks if tracked.identity.rank is not None]
    environments = (tracked.observed.environment for tracked in (*watch.ranks, *watch.watched))
    started_ns = min((tracked.identity.started_ns for tracked in watch.ranks or watch.watched), default=time.time_ns())
    return Site(
        environment=next(filter(None, environments), {}),
        ranks=tuple(sorted({identity.rank or 0 for identity in ranks})),
        world_size=max((identity.world_size or 0 for identity in ranks), default=0),
        rendezvous=ranks[0].world.rpartition("/")[2] if ranks else "",
        age_s=(time.time_ns() - started_ns) / 1e9,
        started_ns=started_ns,
        is_starting=not any(tracked.header.group_limit for tracked in watch.ranks),
    )


class Venue(NamedTuple):
    scheme: str
    meeting: Meeting
    job: str
    secret: bytes | None
    """The user's."""
    period_s: float


class CannotMeet(Exception):
    """Says what to do about it."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def user_secret() -> bytes | None:
    secret = os.environb.get(SECRET_VARIABLE.encode(), b"").strip()
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise CannotMeet(
            f"{SECRET_VARIABLE} must have at least {_SHORTEST_SECRET} characters; `openssl rand -hex 16` makes one"
        )
    return secret or None


def _spans_nodes(site: Site, scheme: str) -> bool:
    if nodes := site.number("GROUP_WORLD_SIZE"):
        return nodes > 1
    if scheme == "auto":
        return False
    return len(site.ranks) < site.world_size and site.age_s > _REGISTERED_S and site.number("SLURM_NNODES") != 1


def _job(site: Site, settings: Settings) -> str:
    variable = site.environment.get
    if chosen := variable("HANGDOCTOR_JOB_ID") or settings.job_id:
        return _digest(chosen)
    if variable("MASTER_ADDR") and variable("MASTER_PORT"):
        return _digest(variable("TORCHELASTIC_RUN_ID"), variable("MASTER_ADDR"), variable("MASTER_PORT"))
    if variable("SLURM_JOB_ID"):
        return _digest(variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"))
    raise CannotMeet("nothing tells which nodes belong to this job; set HANGDOCTOR_JOB_ID to the same text on each")


def find_venue(site: Site, settings: Settings) -> Venue | None:
    join = settings.join or site.environment.get("HANGDOCTOR_JOIN") or "auto"
    scheme, separator, place = join.partition("://")
    if not separator and join not in ("auto", "off", STORE):
        scheme, place = DIRECTORY, join
    # A plugin's job may have a driver on another node, also when all its ranks are here.
    is_of_plugin = separator and scheme != STORE
    if scheme == "off" or not (is_of_plugin or _spans_nodes(site, scheme)):
        return None
    job = key = _job(site, settings)
    if scheme in ("auto", STORE) and not place:
        host, port = site.environment.get("MASTER_ADDR"), site.number("MASTER_PORT")
        if not (host and port):
            raise CannotMeet("MASTER_ADDR and MASTER_PORT are not set; give --join a shared directory instead")
        # The store is the job's own, and each node may spell its host in another way.
        scheme, place, key = STORE, f"{host}:{port}", _digest(port)
    is_host = 0 in site.ranks or site.number("GROUP_RANK") == 0
    return Venue(scheme, Meeting(place, key, is_host), job, user_secret(), max(0.5, site.world_size / _RANKS_A_SECOND))
