"""What the links between some ranks, and their set-up, show when an operation never finishes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hangdoctor.analysis import placement, xids
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.hardware import ECC_ERRORS, Gpu, Hardware, Port, Rise
from hangdoctor.model.ranges import fold, name_ranks

# These only shape logs and dumps, or name a rank's own identity.
_MAY_DIFFER = re.compile(r"NCCL_(DEBUG\w*|\w*_FILE|HOSTID|RAS_\w+|PROFILER_\w+|VERSION|HOME|ROOT\w*|\w*_DIR)")
_MAY_DIFFER_BY_HOST = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX")
_MAX_VALUES = 3
_MAX_DIFFERENCES = 4

IsTimely = Callable[[int], bool]


class Suspect(NamedTuple):
    name: str
    signs: list[str]
    advice: str
    is_dated: bool = True
    """Else it may have been so since long before the job."""

    @property
    def explanation(self) -> Explanation:
        return Explanation(f"{words.capital(self.name)}: {'; '.join(self.signs)}.", self.advice)


def _risen(rises: list[Rise], is_timely: IsTimely) -> list[str]:
    link_errors = (rise for rise in rises if rise.counter != ECC_ERRORS)
    return [f"{rise.counter} rose by {rise.by}" for rise in link_errors if is_timely(rise.noticed_ns)]


def _nvlinks(host: Hardware, gpu: Gpu, is_timely: IsTimely) -> Suspect:
    lost = [link for link, at_ns in gpu.links_lost.items() if is_timely(at_ns)]
    signs = [*([f"link {fold(lost)} went down"] if lost else []), *_risen(gpu.rises, is_timely)]
    for xid in gpu.xids:
        if (meaning := xids.meaning(xid)) and meaning.kind == "link" and is_timely(xid.at_ns):
            signs.append(f"Xid {xid.code}, {meaning.words}")
    advice = f"Run `nvidia-smi nvlink --status` on {host.host}; the fault may be at either end of the link."
    return Suspect(f"NVLink at {gpu.title} of {host.host}", signs, advice)


def _port(host: Hardware, port: Port, is_timely: IsTimely) -> Suspect:
    name, signs = f"port {port.name} of {host.host}", _risen(port.rises, is_timely)
    advice = f"Check the cable and the switch port of {port.name} on {host.host}, with `ibstat` and `mlxlink`."
    if port.went_down_ns and is_timely(port.went_down_ns):
        signs.insert(0, f"it went from ACTIVE to {port.state}")
    elif not port.is_active and port.was_used and not port.went_down_ns:  # a port that was never cabled is down too
        return Suspect(name, [f"it is {port.state}, and has carried traffic before", *signs], advice, bool(signs))
    return Suspect(name, signs, advice)


def _by_host(job: Job, ranks: list[Rank]) -> list[tuple[Hardware, list[Rank]]]:
    placed = defaultdict(list)
    for rank in ranks:
        placed[rank.process.host].append(rank)
    return [(host, placed[host.host]) for host in job.snapshot.hardware if host.host in placed]


def _uses_network(ranks: list[Rank]) -> bool:
    """Within one host, NCCL takes it only if it is told to, or takes the ranks for strangers."""
    places = {(rank.process.host, rank.process.environment.get("NCCL_HOSTID")) for rank in ranks}
    switches = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")
    return len(places) > 1 or any(all(r.process.environment.get(name) == "1" for name in switches) for r in ranks)


def link_suspects(job: Job, ranks: list[Rank], on_device: bool) -> list[Suspect]:
    """Of the links that these ranks can have used."""
    found, uses_network = [], _uses_network(ranks)
    for host, local in _by_host(job, ranks):

        def is_timely(at_ns: int, local: list[Rank] = local) -> bool:
            return any(placement.is_timely(job, rank, at_ns) for rank in local)

        if on_device:
            own = {gpu.uuid for rank in local for gpu in placement.own_gpus(job, rank)}
            is_mapped = all(rank.process.gpus for rank in local)
            found += [
                _nvlinks(host, gpu, is_timely)
                for gpu in host.gpus
                if (gpu.links_lost or gpu.rises or gpu.xids) and (gpu.uuid in own or not is_mapped)
            ]
            fatal = [xid for xid in host.switch_xids if xid.text.startswith("Fatal") and is_timely(xid.at_ns)]
            advice = f"Read the fabric manager's log on {host.host}."
            found.append(Suspect(f"an NVSwitch of {host.host}", [f"SXid {x.code}, {x.text}" for x in fatal], advice))
        if uses_network:
            found += [_port(host, port, is_timely) for port in host.ports]
    return [suspect for suspect in found if suspect.signs]


def _difference(what: str, values: Mapping[int, str]) -> Iterator[str]:
    holders = defaultdict(list)
    for number, value in values.items():
        holders[value].append(number)
    if len(holders) > 1:
        rarest = sorted(holders.items(), key=lambda held: len(held[1]))
        shown = "; ".join(f"{value} on {name_ranks(numbers)}" for value, numbers in rarest[:_MAX_VALUES])
        yield f"Make {what} the same on every rank: it is {shown}{'; and more' if len(rarest) > _MAX_VALUES else ''}."


def _differences(job: Job, ranks: list[Rank]) -> Iterator[str]:
    for name in sorted({name for rank in ranks for name in rank.process.versions} - {"python"}):
        versions = {rank.number: known for rank in ranks if (known := rank.process.versions.get(name))}
        yield from _difference(f"the version of {name}", versions)
    drivers = {rank.number: host.driver for host, local in _by_host(job, ranks) for rank in local if host.driver}
    yield from _difference("the driver's version", drivers)
    environments = {rank.number: rank.process.environment for rank in ranks if rank.process.environment}
    for name in sorted({name for variables in environments.values() for name in variables if name.startswith("NCCL_")}):
        values = {number: variables.get(name) for number, variables in environments.items()}
        if not _MAY_DIFFER.fullmatch(name) and (name not in _MAY_DIFFER_BY_HOST or None in values.values()):
            yield from _difference(name, {number: "unset" if v is None else v for number, v in values.items()})


def set_up_advice(job: Job, ranks: list[Rank]) -> Iterator[str]:
    """Many healthy clusters have these too, so they are no evidence."""
    yield from list(_differences(job, ranks))[:_MAX_DIFFERENCES]
    for host, _ in _by_host(job, ranks):
        settings = ["the IOMMU translates its GPUs' DMA"] * host.iommu_translates
        settings += [f"ACS is on at its PCI bridge {bridge}" for bridge in host.acs_bridges[:1]]
        if settings:
            yield (
                f"On {host.host}, {' and '.join(settings)}, which can break transfers between GPUs. "
                "A rerun with NCCL_P2P_DISABLE=1 tells whether it does."
            )
