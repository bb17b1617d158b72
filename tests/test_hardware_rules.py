"""What analysis makes of the hardware: faults beside their harmless look-alikes."""

import pytest
from support.jobs import sole_finding, words
from support.nvml_stand_in import bus, uuid

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.hardware import gpu_faults, gpu_state
from hangdoctor.analysis.job import Job
from hangdoctor.bundle.reader import read_bundle
from hangdoctor.bundle.writer import write_bundle
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.hardware import ECC_ERRORS, Gpu, Hardware, Port, Rise, Xid
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.snapshot import Ending, Process, Snapshot
from hangdoctor.reports.terminal import render_summary

S = 10**9
ONSET = 10**18
NOW, LONG_AGO = ONSET + 60 * S, ONSET - 3600 * S
SPINNING = {"busy_percent": 100, "memory_busy_percent": 0, "power_w": 70, "power_limit_w": 300}


def stuck(hosts="aaa", **second_gpu):
    """Three ranks that all entered their second all_reduce. GPU n is rank n's."""
    snapshot = Snapshot([], hardware=[Hardware(name, NOW, "575") for name in dict.fromkeys(hosts)])
    for rank, name in enumerate(hosts):
        process = Process(100 + rank, NOW, name, role="rank", rank=rank, world_size=3, gpus=[uuid(rank)])
        process.started_ns, process.heartbeat_ns = LONG_AGO - 60 * S, NOW
        process.environment = {"RANK": str(rank), "NCCL_DEBUG_FILE": f"log-{rank}", "NCCL_IB_HCA": f"mlx5_{name}"}
        process.groups = [Group(1, "0", (0, 1, 2), backend="nccl", on_device=True, issued=2)]
        process.operations = [
            Operation("all_reduce", 1, 1, "finished", ONSET - S, finished_ns=ONSET - S),
            Operation("all_reduce", 1, 2, "blocked", ONSET),
        ]
        snapshot.processes.append(process)
        gpu = Gpu(uuid(rank), rank, bus=bus(rank), **{**SPINNING, **(second_gpu if rank == 1 else {})})
        next(host for host in snapshot.hardware if host.host == name).gpus.append(gpu)
    return snapshot


def faults(snapshot):
    job = Job(snapshot)
    told = {number: " ".join(map(" ".join, gpu_faults(job, rank))) for number, rank in job.ranks.items()}
    return {number: text for number, text in told.items() if text}


@pytest.mark.parametrize(
    ("gpu", "said"),
    [
        ({"failure": "lost"}, "is lost"),
        ({"failure": "reset required"}, "in need of a reset"),
        ({"failure": "no answer", "blocked_in": "nvmlDeviceGetPowerUsage"}, "nvmlDeviceGetPowerUsage did not return"),
        ({"xids": [Xid(79, ONSET - 2 * S)]}, "62 s ago: Xid 79, it fell off the bus. Take that GPU out of use"),
        ({"xids": [Xid(94, ONSET)]}, "a hardware fault"),
        ({"xids": [Xid(31, ONSET)], "process_count": 1}, "not the hardware's fault"),
        ({"rises": [Rise(ECC_ERRORS, 2, NOW)]}, "2 new uncorrectable ECC errors"),
    ],
)
def test_a_fault_is_its_own_ranks_alone(gpu, said):
    found = faults(stuck(**gpu))
    assert list(found) == [1] and said in found[1]


@pytest.mark.parametrize(
    "gpu",
    [
        {},
        {"busy_percent": 0, "throttled_by": ("heat",)},
        {"blocked_in": "nvmlDeviceGetPowerUsage"},
        {"xids": [Xid(79, LONG_AGO)]},
        {"xids": [Xid(code, ONSET) for code in (45, 63, 74, 92, 154, 999)]},
        {"xids": [Xid(31, ONSET), Xid(94, ONSET)], "process_count": 2},
        {"ecc_errors": 9, "remapping": "failed", "rises": [Rise(ECC_ERRORS, 1, LONG_AGO)]},
        {"rises": [Rise("NVLink replays", 5, NOW)]},
    ],
)
def test_what_is_no_fault_of_the_gpu(gpu):
    assert not faults(stuck(**gpu))


def test_a_gpu_that_is_not_known_to_be_a_ranks_own_explains_nothing():
    snapshot = stuck(failure="lost")
    for process in snapshot.processes:
        process.gpus = list({*process.gpus, uuid(1)})
    assert list(faults(snapshot)) == [1], "the others have only a stray context there"
    for gpus in ([], [uuid(0), uuid(1), uuid(2)]):
        for process in snapshot.processes:
            process.gpus = gpus
        assert not faults(snapshot)


def test_on_a_shared_gpu_an_application_fault_is_nobodys():
    snapshot = stuck(xids=[Xid(13, ONSET)])
    snapshot.processes[0].gpus = [uuid(1)]
    assert not faults(snapshot)


def test_an_xid_explains_no_end_that_came_before_it_and_no_process_that_started_after_it():
    snapshot = stuck(xids=[Xid(48, ONSET + 30 * S)])
    snapshot.processes[1].ending = Ending(ONSET + S, signal="SIGSEGV")
    assert not faults(snapshot)
    snapshot.processes[1].ending.at_ns = ONSET + 31 * S
    assert "Xid 48" in words(sole_finding(diagnose(snapshot), "exited", [1]))
    snapshot = stuck(xids=[Xid(48, ONSET - 5 * S)])
    snapshot.processes[1].started_ns = ONSET - 4 * S
    assert not faults(snapshot)


def test_work_on_the_host_does_not_make_an_xid_old():
    snapshot = stuck(xids=[Xid(79, ONSET)])
    snapshot.processes[1].groups.append(Group(2, "1", (1,), backend="gloo", issued=1))
    snapshot.processes[1].operations.append(Operation("barrier", 2, 1, "finished", NOW, finished_ns=NOW))
    assert list(faults(snapshot)) == [1]


@pytest.mark.parametrize(
    ("gpu", "state"),
    [
        ({}, "GPU 1 is spinning, as when a kernel waits"),
        ({"power_w": 290}, "GPU 1 is 100% busy"),
        ({"memory_busy_percent": 30}, "GPU 1 is 100% busy"),
        ({"power_w": None}, "GPU 1 is 100% busy"),
        ({"busy_percent": 0}, "GPU 1 is idle"),
        ({"failure": "lost"}, "GPU 1 is lost"),
        ({"busy_percent": None}, ""),
    ],
)
def test_state(gpu, state):
    job = Job(stuck(**gpu))
    assert gpu_state(job, job.ranks[1]) == state


def transport(snapshot):
    return sole_finding(diagnose(snapshot), "transport", [])


def with_port(port, hosts="aab"):
    snapshot = stuck(hosts)
    snapshot.hardware[-1].ports = [Port("mlx5_0:1", "ACTIVE", True), port]
    return snapshot


def with_switch_xid(xid):
    snapshot = stuck()
    snapshot.hardware[0].switch_xids = [xid]
    return snapshot


@pytest.mark.parametrize(
    ("snapshot", "suspect", "sign"),
    [
        (stuck(links_lost={3: NOW}), "NVLink at GPU 1 of a", "link 3 went down"),
        (stuck(rises=[Rise("NVLink replays", 40, NOW)]), "NVLink at GPU 1 of a", "replays rose by 40"),
        (stuck(xids=[Xid(74, ONSET)]), "NVLink at GPU 1 of a", "Xid 74"),
        (with_switch_xid(Xid(20034, ONSET, "Fatal, Link 12")), "an NVSwitch of a", "SXid 20034"),
        (with_port(Port("mlx5_1:1", "DOWN", True, NOW)), "port mlx5_1:1 of b", "from ACTIVE to DOWN"),
        (with_port(Port("mlx5_1:1", "ACTIVE", rises=[Rise("symbol_error", 7, NOW)])), "port mlx5_1:1 of b", "by 7"),
    ],
)
def test_transport_names_the_link_and_no_rank(snapshot, suspect, sign):
    finding = transport(snapshot)
    assert finding.headline.endswith(f"suspect {suspect}") and sign in " ".join(finding.evidence)


@pytest.mark.parametrize(
    "snapshot",
    [
        stuck(),
        stuck("aab"),
        stuck(links_lost={3: LONG_AGO}, rises=[Rise("NVLink replays", 40, LONG_AGO)], xids=[Xid(74, LONG_AGO)]),
        stuck(xids=[Xid(145, ONSET, "RLW_RXPIPE Nonfatal XC0")]),
        with_switch_xid(Xid(12028, ONSET, "Non-fatal, Link 32")),
        with_port(Port("mlx5_1:1", "DOWN")),
        with_port(Port("mlx5_1:1", "DOWN", True, LONG_AGO)),
        with_port(Port("mlx5_1:1", "DOWN", True, NOW), hosts="aaa"),
    ],
)
def test_transport_with_nothing_to_go_by(snapshot):
    finding = transport(snapshot)
    snapshot.hardware = []
    assert finding == transport(snapshot) and "Make " not in words(finding)


def test_a_port_that_is_down_since_nobody_knows_when_stays_out_of_the_headline():
    finding = transport(with_port(Port("mlx5_1:1", "DOWN", True)))
    assert "mlx5_1:1" not in finding.headline and "has carried traffic before" in " ".join(finding.evidence)


def test_set_up_suspects_are_only_advice():
    snapshot, plain = stuck("aab"), transport(stuck("aab"))
    snapshot.processes[2].environment["NCCL_PROTO"] = "LL"
    for process, version in zip(snapshot.processes, ("2.27.3", "2.28.9", "2.28.9"), strict=True):
        process.versions["nccl"] = version
    first, second = snapshot.hardware
    first.iommu_translates, first.acs_bridges, second.driver = True, ("0000:02:00.0",), "550"
    finding = transport(snapshot)
    assert (finding.headline, finding.evidence) == (plain.headline, plain.evidence)
    for said in (
        "NCCL_PROTO the same on every rank: it is LL on rank 2; unset on ranks 0-1",
        "2.27.3 on rank 0; 2.28.9 on ranks 1-2",
        "550 on rank 2",
        "On a, the IOMMU translates its GPUs' DMA and ACS is on",
    ):
        assert said in " ".join(finding.advice)


def test_the_hardware_survives_a_bundle_and_is_shown_only_with_trouble(tmp_path):
    snapshot = stuck("aab", links_lost={3: NOW}, xids=[Xid(74, LONG_AGO)], throttled_by=("heat",))
    snapshot.hardware[1].ports = [Port("mlx5_0:1", "ACTIVE", True), Port("mlx5_1:1", "\x1b[2J", True, NOW)]
    diagnosis = diagnose(snapshot)
    assert read_bundle(write_bundle(tmp_path, snapshot, diagnosis, "")).hardware == snapshot.hardware
    summary = render_summary(diagnosis, snapshot)
    assert "GPU 2 of b (rank 2): spinning" in summary and "heat; NVLink 3 went down; Xid 74 1:01:00 ago" in summary
    assert "mlx5_1:1 of b: \\x1b[2J" in summary and "mlx5_0" not in summary
    assert "GPU" not in render_summary(Diagnosis(state="healthy"), snapshot)
