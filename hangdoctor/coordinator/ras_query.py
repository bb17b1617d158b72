"""The last collector. Asking NCCL's RAS may crash the job, so it waits until all else is in a bundle."""

from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import merge
from hangdoctor.collectors import nccl_ras
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.coordinator import actions
from hangdoctor.coordinator.incident import Incident
from hangdoctor.model.ras import RasReport
from hangdoctor.model.snapshot import Gap, Snapshot

_QUERY_S = 15.0
_SPARE_S = 2.0  # for the query to give its own reason


def _ask(
    incident: Incident, here: Snapshot, bundle: Path | None, say: Callable[[str], None]
) -> RasReport | Unavailable:
    if bundle is None:
        return Unavailable("not asked, since the other evidence could not be saved first")
    if any(finding.kind == "init" for finding in incident.diagnosis.findings):
        return Unavailable("not asked, since that has crashed jobs while they created a communicator")
    say(f"asking NCCL's RAS; the other evidence is safe in {bundle}")
    return gather({0: lambda: nccl_ras.query(here, _QUERY_S)}, _QUERY_S + _SPARE_S)[0]


def add_ras(
    incident: Incident,
    bundle: Path | None,
    summarise: Callable[[Incident], str],
    output: str,
    say: Callable[[str], None],
    here: Snapshot | None = None,
) -> Incident:
    """Returns the incident with the answer, or with why there is none, and puts that in the bundle's place.

    `here` has this node's processes, where the incident has other nodes' too.
    """
    answer, snapshot = _ask(incident, here or incident.snapshot, bundle, say), incident.snapshot
    if isinstance(answer, Unavailable):
        gaps = [Gap("NCCL's RAS", str(answer)), *snapshot.gaps]  # first, since a report shows only a few
        incident = Incident(structs.replace(snapshot, gaps=gaps), incident.diagnosis)
    else:
        answered = structs.replace(here or snapshot, ras=answer)
        snapshot = merge([snapshot, answered]) if snapshot.nodes else answered
        incident = Incident(snapshot, diagnose(snapshot))
    if bundle:
        actions.save_again(incident, bundle, summarise(incident), output, say)
    return incident
