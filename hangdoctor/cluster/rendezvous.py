"""Decides whether a job spans nodes, and where they meet. The job's own store decides, unless the user does."""

import hashlib
import os
from typing import NamedTuple

from hangdoctor.cluster.local_node import LaunchInfo
from hangdoctor.cluster.store_connection import StoreConnection
from hangdoctor.cluster.transport_worker import DIRECTORY, STORE
from hangdoctor.model.exchange import Meeting

SECRET_VARIABLE = "HANGDOCTOR_SECRET"
_MIN_SECRET_LENGTH = 16
_MIN_PERIOD_S = 0.5
_RANKS_PER_SECOND = 4096  # the larger the job, the less often each node sends
_REGISTRATION_S = 3.0  # for all ranks of a node to start
_INIT_EXPECTED_S = 60.0  # until then, init_process_group may still show what the variables do not


class Rendezvous(NamedTuple):
    scheme: str
    meeting: Meeting
    job: str
    secret: bytes | None
    """None unless the user set one."""
    period_s: float
    """The time between two heartbeats."""
    store: StoreConnection | None = None


def heartbeat_period_s(launch: LaunchInfo) -> float:
    return max(_MIN_PERIOD_S, launch.world_size / _RANKS_PER_SECOND)


class RendezvousError(Exception):
    """Its message says what the user can do."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def user_secret() -> bytes | None:
    secret = os.environb.get(SECRET_VARIABLE.encode(), b"").strip()
    if 0 < len(secret) < _MIN_SECRET_LENGTH:
        raise RendezvousError(
            f"{SECRET_VARIABLE} must have at least {_MIN_SECRET_LENGTH} characters; "
            "create one with `openssl rand -hex 16`"
        )
    return secret or None


def chosen_join(launch: LaunchInfo, join: str | None) -> str:
    return join or launch.environment.get("HANGDOCTOR_JOIN") or "auto"


def _spans_nodes(launch: LaunchInfo, scheme: str, store: StoreConnection | None) -> bool:
    if nodes := launch.int_variable("GROUP_WORLD_SIZE"):
        return nodes > 1
    if store or scheme == "auto":
        return store is not None
    has_remote_ranks = len(launch.ranks) < launch.world_size and launch.age_s > _REGISTRATION_S
    return has_remote_ranks and launch.int_variable("SLURM_NNODES") != 1


def _job_key(launch: LaunchInfo, job_id: str | None, store: StoreConnection | None) -> str | None:
    variable = launch.environment.get
    if chosen := variable("HANGDOCTOR_JOB_ID") or job_id:
        return _digest(chosen)
    if variable("MASTER_ADDR") and variable("MASTER_PORT"):
        return _digest(variable("TORCHELASTIC_RUN_ID"), variable("MASTER_ADDR"), variable("MASTER_PORT"))
    # Inside Slurm, the ranks on mpirun's own node are in another step than the rest.
    if namespace := variable("PMIX_NAMESPACE"):
        return _digest(variable("SLURM_JOB_ID"), namespace)
    if variable("SLURM_JOB_ID"):
        return _digest(variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"))
    return _digest(store.host, store.port) if store else None


def _store_address(launch: LaunchInfo, store: StoreConnection | None) -> tuple[str, int] | None:
    """The variables are those at the start of the process, so the job may have given torch another address."""
    if store:
        return store.host if store.own_host == store.host else f"{store.own_host}@{store.host}", store.port
    host, port = launch.environment.get("MASTER_ADDR"), launch.int_variable("MASTER_PORT")
    return (host, port) if host and port else None


def find_rendezvous(
    launch: LaunchInfo, join: str | None = None, job_id: str | None = None, store: StoreConnection | None = None
) -> Rendezvous | None:
    """None if this node is watched by itself, at least for now."""
    join = chosen_join(launch, join)
    scheme, separator, place = join.partition("://")
    if not separator and join not in ("auto", "off", STORE):
        scheme, place = DIRECTORY, join
    # A plugin's job may have a driver on another node, even when all its ranks are here.
    is_set_by_plugin = separator and scheme != STORE
    if scheme == "off" or not (is_set_by_plugin or _spans_nodes(launch, scheme, store)):
        return None
    job = key = _job_key(launch, job_id, store)
    uses_jobs_store, address = scheme in ("auto", STORE) and not place, _store_address(launch, store)
    if uses_jobs_store and address:
        # The store is the job's own, and each node may use a different name for its host.
        scheme, place, key = STORE, "{}:{}".format(*address), _digest(address[1])
    if not (job and key) or (uses_jobs_store and not address):
        if launch.is_starting and launch.age_s < _INIT_EXPECTED_S:
            return None
        raise RendezvousError(
            "the job has no TCP store that connects its nodes; give --join a shared directory instead"
            if job
            else "cannot tell which nodes belong to this job; set HANGDOCTOR_JOB_ID to the same value on every node"
        )
    is_host = 0 in launch.ranks or launch.int_variable("GROUP_RANK") == 0
    return Rendezvous(scheme, Meeting(place, key, is_host), job, user_secret(), heartbeat_period_s(launch), store)
