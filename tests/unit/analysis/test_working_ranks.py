"""A late rank that is working is slow, and one that only looks busy is absent."""

import pytest
from msgspec.structs import replace
from support.facts import assert_fact, codes
from support.small_jobs import NOW_NS, OWN_LINE, SCRIPT, SECOND, STDLIB, at, job, last_rank_absent, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.escalation import is_unproven_spin, may_have_begun_work
from hangdoctor.model.activity import Activity
from hangdoctor.model.code import Frame, RaisedError, SourceLine, Stack, Visit
from hangdoctor.model.conditions import Pressure, Thread
from hangdoctor.model.hardware import Gpu, Hardware
from hangdoctor.model.progress import Progress
from hangdoctor.model.snapshot import Note, Phase, Thresholds

LATE_PID = 102
WRITES = Activity("writing", 4e7, NOW_NS, LATE_PID, target="/data/checkpoint-310/optimizer.pt")
COMPUTES = Activity("computing", 1.0, NOW_NS, LATE_PID)
CRASH = RaisedError(1, "uncaught", "ValueError", "no such shard", NOW_NS - 500 * SECOND)


def late(*activities, lines=None, thresholds=None, **fields):
    """Ranks 0 and 1 have waited about ten minutes for rank 2, which was seen at each of `lines`."""
    snapshot, absent = last_rank_absent(lines=lines, thresholds=thresholds or Thresholds())
    absent.stacks[0].visits = [Visit((at(line),), NOW_NS, 4) for line in lines or ()]
    snapshot.processes[2] = replace(absent, activities=list(activities), measured_ns=NOW_NS, **fields)
    return snapshot


def loop(test, *texts):
    return {OWN_LINE + index: SourceLine(text, loops=((OWN_LINE - 1, test),)) for index, text in enumerate(texts)}


def test_writing_rank_is_named_with_its_file_its_rate_and_the_time_that_is_left():
    diagnosis = diagnose(late(WRITES))
    (finding,) = diagnosis.findings
    assert (diagnosis.state, finding.confidence, finding.culprits, finding.waiting) == ("slow", "likely", [2], [0, 1])
    assert_fact(finding, "working", doing="writing", rate=4e7, target=WRITES.target, place={"line": OWN_LINE})
    assert finding.figures == {"hung_in_s": 1800 - 595}
    assert not diagnosis.is_fault


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        (loop("", "tokens = tokenize(row)", "rows.append(pack(tokens))"), "slow"),
        (loop("time.time() < until", "x = torch.tanh(x @ w)"), "slow"),
        (loop("", "total += (a * b).sum().item()"), "slow"),
        (loop("", "print(torch.linalg.norm(weights))"), "slow"),
        (loop("", "row.append(min(above[j] + 1, diagonal + (a != b)))"), "slow"),
        (loop("", "row.append(pattern.match(text))"), "hung"),
        (loop("True", "time.sleep(np.random.rand() / 1000)"), "hung"),
        (loop("not flag.item()", "while not flag.item():"), "hung"),
        (loop("not ready", "tries += 1"), "hung"),
        (loop("True", "if os.path.exists(path):", "time.sleep(0)", "print('waiting')"), "hung"),
        (loop("True", "requests.get(url)", "log.warning('again')"), "hung"),
        (loop("more()", *["while more(): total += sum(i * i for i in row)"] * 2), "slow"),
        (loop("time.time() - began < 26", "while time.time()-began<26: a@a"), "slow"),
        (loop("error > 1e-9", "while error > 1e-9: x = w@x"), "slow"),
        (loop("error > 1e-9", "x=w@x"), "slow"),
        (loop("error > 1e-9", "x = w @ -x"), "slow"),
        (loop("time.monotonic() < until", "x = x * x + 1"), "slow"),
        (loop("time.monotonic() < until", "while time.monotonic() < until: x = x * x + 1"), "slow"),
        (loop("time.monotonic() < until", "while time.monotonic() < until: pass"), "hung"),
        (loop("time.monotonic() < until and (not ready)", "tries += 1"), "hung"),
        (loop("not ready()", *["while not ready(): tries += 1"] * 2), "hung"),
        (loop("not ready()", *["while not ready(): time.sleep(0)"] * 2), "hung"),
    ],
)
def test_busy_core_is_work_only_where_the_code_gets_on(lines, state):
    assert diagnose(late(COMPUTES, lines=lines)).state == state


@pytest.mark.parametrize(
    ("other_place", "state"),
    [(Frame(SCRIPT, 43, "tokenize"), "slow"), (at(OWN_LINE + 2), "slow"), (at(OWN_LINE + 1), "hung")],
)
def test_costly_loop_test_is_work_if_the_thread_is_also_seen_past_that_loop(other_place, state):
    snapshot = late(COMPUTES, lines=loop("size(text) > 9", "while size(text) > 9:", "text = shorten(text)"))
    in_the_test = at(OWN_LINE), Frame(SCRIPT, 42, "tokenize")
    snapshot.processes[2].stacks[0].visits = [Visit(in_the_test, NOW_NS, 15), Visit((other_place,), NOW_NS, 1)]
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        (loop("True", "words = split(text)", "counts[word] += 1"), "slow"),
        (loop("True", "try:", "task = todo.get(timeout=0)", "except queue.Empty:", "continue"), "hung"),
        ({}, "hung"),
    ],
)
def test_worker_that_mostly_waits_for_its_queue_is_judged_by_its_other_places(lines, state):
    snapshot = late(COMPUTES, lines=lines)
    in_queue = Frame(f"{STDLIB}/threading.py", 272, "__enter__"), Frame(f"{STDLIB}/queue.py", 165, "get")
    snapshot.processes[2].stacks[0].visits.append(Visit(in_queue, NOW_NS, 40))
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize(
    ("text", "has_left_it", "state"),
    [
        ("results.append(score(item))", True, "slow"),
        ("results.append(score(item))", False, "hung"),
        ("tries += 1", True, "hung"),
    ],
)
def test_pool_that_is_seen_at_one_call_works_if_that_call_ends(text, has_left_it, state):
    snapshot = late(replace(COMPUTES, tid=7), lines=loop("True", text))
    working = (at(OWN_LINE),)
    waiting = Frame(f"{STDLIB}/threading.py", 272, "__enter__"), Frame(f"{STDLIB}/queue.py", 165, "get"), at(90)
    visits = [Visit(waiting, NOW_NS, 5), Visit(working, NOW_NS - SECOND, 1)] if has_left_it else []
    process = snapshot.processes[2]
    process.stacks = [Stack(7, working, tid=7), Stack(8, waiting, tid=8, visits=visits)]
    process.threads = [Thread(tid, "python", "S", has_run=True) for tid in (7, 8)]
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize(
    ("holds_gil", "agent_answers", "state"), [(True, True, "slow"), (True, False, "hung"), (False, True, "hung")]
)
def test_loop_over_data_gets_on_while_it_hands_over_the_gil(holds_gil, agent_answers, state):
    snapshot = late(COMPUTES, lines=loop("", "found = pattern.match(text)"), gil_held=not agent_answers)
    snapshot.processes[2].stacks[0].holds_gil = holds_gil
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize(("others_run", "state"), [(True, "slow"), (False, "hung")])
def test_pool_with_one_sample_of_each_thread_is_judged_by_all_that_run(others_run, state):
    lines = loop("", "words = split(text)", "counts = count(words)")
    snapshot = late(replace(COMPUTES, tid=7), lines=lines, gil_held=True)
    process = snapshot.processes[2]
    process.stacks = [Stack(tid, (at(OWN_LINE + tid % 2),), tid=tid) for tid in (7, 8, 9)]
    process.threads = [Thread(tid, "python", "S", has_run=others_run or tid == 7) for tid in (7, 8, 9)]
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize("first", [(), (Frame(SCRIPT, 90, "watch"),)], ids=["no stack", "another task"])
@pytest.mark.parametrize(("text", "state"), [("total += torch.mm(a, b)", "slow"), ("while not ready:", "hung")])
def test_pool_is_judged_by_most_of_its_busiest_threads(first, text, state):
    snapshot = late(replace(COMPUTES, tid=7, pool_tids=(8, 9)), lines=loop("not ready", text))
    snapshot.processes[2].stacks = [Stack(7, first, tid=7), *(Stack(n, (at(OWN_LINE),), tid=n) for n in (8, 9))]
    assert diagnose(snapshot).state == state


def test_one_poller_among_native_workers_does_not_decide_for_them():
    snapshot = late(replace(COMPUTES, tid=7, pool_tids=(8, 9)), lines=loop("", "x = encode(batch)", "y = pack(x)"))
    snapshot.processes[2].stacks.append(Stack(9, (Frame(f"{STDLIB}/selectors.py", 415, "select"),), tid=9))
    assert diagnose(snapshot).state == "slow"


def test_one_computing_thread_does_not_excuse_a_pool_that_spins():
    lines = loop("not ready", "while not ready:", "total += torch.mm(a, b)")
    snapshot = late(replace(COMPUTES, tid=7, pool_tids=(8, 9)), lines=lines)
    snapshot.processes[2].stacks = [Stack(n, (at(OWN_LINE + (n == 7)),), tid=n) for n in (7, 8, 9)]
    assert diagnose(snapshot).state == "hung"


@pytest.mark.parametrize(("pool_tids", "must_wait"), [((8, 9), True), ((), False)])
def test_verdict_waits_for_a_stack_of_a_pool_that_keeps_the_agent_from_answering(pool_tids, must_wait):
    snapshot = late(replace(COMPUTES, tid=7, pool_tids=pool_tids), gil_held=True, stacks=[])
    assert is_unproven_spin(diagnose(snapshot).findings[0], snapshot) == must_wait


@pytest.mark.parametrize(
    ("thread", "activities", "must_wait"),
    [
        (Thread(LATE_PID, "python", "R", cpu_share=0.1), [], True),
        (Thread(LATE_PID, "python", "S", cpu_share=0.6), [], True),
        (Thread(LATE_PID, "python", "R"), [replace(COMPUTES, at_ns=NOW_NS - 60 * SECOND)], True),
        (Thread(LATE_PID, "python", "R", cpu_share=1.0), [COMPUTES], False),
        (Thread(LATE_PID, "python", "S", cpu_share=0.02), [], False),
        (Thread(7, "gloo", "R", cpu_share=1.0), [], False),
    ],
)
def test_verdict_waits_for_the_measurement_of_a_rank_that_has_just_begun_to_run(thread, activities, must_wait):
    snapshot = late(*activities, threads=[thread])
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, may_have_begun_work(diagnosis.findings[0], snapshot)) == ("hung", must_wait)


@pytest.mark.parametrize(("busy_for_s", "state"), [(2, "slow"), (20, "hung")])
def test_sleep_before_the_work_began_is_no_poll(busy_for_s, state):
    lines = loop("True", "x = encode(batch)", "y = pack(x)", "time.sleep(pause)")
    snapshot = late(replace(COMPUTES, since_ns=NOW_NS - busy_for_s * SECOND), lines=lines)
    snapshot.processes[2].stacks[0].visits[2] = Visit((at(OWN_LINE + 2),), NOW_NS - 3 * SECOND, 12)
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize(("tids", "state"), [([LATE_PID], "slow"), ([LATE_PID, 7], "hung")])
def test_thread_that_has_just_ended_was_no_endless_native_spin(tids, state):
    snapshot = late(replace(COMPUTES, tid=7), threads=[Thread(tid, "python", "S") for tid in tids])
    assert diagnose(snapshot).state == state


def saving(since_s, allowance_s=180):
    return [Phase("saving", NOW_NS - since_s * SECOND, allowance_s=allowance_s)]


@pytest.mark.parametrize(
    ("snapshot", "state"),
    [
        (late(phases=saving(170)), "healthy"),
        (late(phases=saving(190)), "hung"),
        (late(phases=saving(70), thresholds=Thresholds(stall_after_s=5)), "hung"),
        (late(WRITES, phases=saving(590)), "slow"),
        (late(replace(WRITES, at_ns=NOW_NS - 100 * SECOND), phases=saving(590)), "healthy"),
        (late(phases=saving(170), thresholds=Thresholds(phase_budgets={"saving": 60})), "hung"),
        (late(phases=saving(170), thresholds=Thresholds(busy_after_s=100)), "hung"),
    ],
)
def test_slow_phase_of_a_framework_excuses_silence_up_to_its_allowance(snapshot, state):
    assert diagnose(snapshot).state == state


def test_finding_has_the_step_and_the_slow_phase():
    snapshot = late(phases=[*saving(500), Phase("running callbacks", NOW_NS - 400 * SECOND, allowance_s=90)])
    snapshot.processes[2].notes = [Note(NOW_NS - 501 * SECOND, {"step": 310})]
    assert_fact(diagnose(snapshot).findings[0], "at_step", step=310, phase="saving")


def test_log_of_a_polling_loop_is_no_work():
    lines = loop("not os.path.exists(path)", "print('waiting', file=log)")
    assert diagnose(late(WRITES, lines=lines)).state == "hung"


@pytest.mark.parametrize(("stopped_s", "state"), [(1, "slow"), (10, "healthy"), (16, "hung")])
def test_work_that_has_stopped_for_a_threshold_is_a_hang(stopped_s, state):
    assert diagnose(late(replace(WRITES, at_ns=NOW_NS - stopped_s * SECOND))).state == state


@pytest.mark.parametrize(
    ("snapshot", "figures"),
    [
        (late(), {}),
        (late(replace(WRITES, at_ns=NOW_NS - 20 * SECOND)), {"stuck_s": 20}),
        (late(replace(WRITES, at_ns=NOW_NS - 599 * SECOND)), {}),
        (late(WRITES, thresholds=Thresholds(busy_after_s=500)), {"stuck_s": 95}),
        (late(WRITES, phases=[Phase("save", NOW_NS - 600 * SECOND, timeout_s=60)]), {"stuck_s": 535}),
        (late(COMPUTES, lines=loop("not ready", "tries += 1")), {}),
    ],
)
def test_hang_says_how_much_of_the_wait_no_work_excuses(snapshot, figures):
    assert diagnose(snapshot).findings[0].figures == figures


def test_slow_wait_says_what_the_working_rank_lacks():
    diagnosis = diagnose(late(WRITES, pressure=Pressure(throttled_share=0.9, major_faults_per_s=400)))
    assert diagnosis.state == "slow" and {"cpu_throttled", "waits_for_pages"} <= {*codes(diagnosis.findings[0])}


def with_timeout(snapshot, seconds):
    snapshot.processes[0].operations[-1].host_timeout_s = seconds
    return snapshot


@pytest.mark.parametrize(
    ("snapshot", "source"),
    [
        (late(WRITES, thresholds=Thresholds(busy_after_s=500)), "busy_after"),
        (with_timeout(late(WRITES), 600), "torch"),
        (late(WRITES, engine_timeout_s=600), "engine"),
        (late(WRITES, phases=[Phase("save", NOW_NS - 500 * SECOND, timeout_s=60)]), "phase"),
    ],
)
def test_work_is_a_hang_at_its_nearest_limit(snapshot, source):
    diagnosis = diagnose(snapshot)
    assert diagnosis.state == "hung"
    assert_fact(diagnosis.findings[0], "work_limit", source=source, is_reached=True)


def test_work_is_slow_until_shortly_before_the_timeout():
    assert diagnose(with_timeout(late(WRITES), 620)).findings[0].figures == {"hung_in_s": 10}


def test_one_line_that_waits_for_a_device_is_no_work():
    snapshot = late(COMPUTES, lines=loop("", "batch = next(data)", "total += loss.item()"), gpus=["GPU-2"])
    assert diagnose(snapshot).state == "hung"


@pytest.mark.parametrize(
    ("reading", "state", "stuck_s"),
    [
        ({"memory_busy_percent": 40}, "slow", None),
        ({"memory_busy_percent": 40, "process_count": 2}, "hung", None),
        ({"memory_busy_percent": 3}, "hung", None),
        ({"memory_busy_percent": 3, "worked_ns": NOW_NS - 5 * SECOND}, "healthy", None),
        ({"memory_busy_percent": 3, "worked_ns": NOW_NS - 20 * SECOND}, "hung", 20),
    ],
)
def test_gpu_counts_as_working_until_it_has_been_quiet_for_a_threshold(reading, state, stuck_s):
    snapshot = late(gpus=["GPU-2"])
    snapshot.hardware = [Hardware("", NOW_NS, gpus=[Gpu("GPU-2", busy_percent=90, **reading)])]
    diagnosis = diagnose(snapshot)
    assert diagnosis.state == state
    assert next((finding.figures.get("stuck_s") for finding in diagnosis.findings), None) == stuck_s


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        (loop("os.path.exists(lock)", "while os.path.exists(lock): pass"), "hung"),
        (loop("len(os.listdir(folder)) < count", "time.sleep(0)"), "hung"),
        (loop("not ready", "tries += 1"), "hung"),
        (loop("layers", "quantize(layers.pop())"), "healthy"),
        ({OWN_LINE: SourceLine("index = build_index(corpus)")}, "healthy"),
    ],
)
def test_start_up_excuses_a_long_call_but_not_a_spin(lines, state):
    snapshot = late(COMPUTES, lines=lines, busy_ns=NOW_NS)
    for process in snapshot.processes:  # each call is the first from its line
        for operation in process.operations:
            operation.site = operation.seq
    assert diagnose(snapshot).state == state


def test_work_does_not_excuse_a_rank_whose_program_has_ended_or_that_is_stopped():
    assert diagnose(late(WRITES, leaving_ns=NOW_NS - 500 * SECOND)).state != "slow"
    assert diagnose(late(WRITES, leaving_ns=NOW_NS - 500 * SECOND, exceptions=[CRASH])).state == "hung"
    assert diagnose(late(WRITES, stopped_by="a signal", heartbeat_ns=NOW_NS - 60 * SECOND)).findings[0].kind == "frozen"


def test_work_of_a_waiting_rank_does_not_excuse_the_absent_one():
    snapshot, _ = last_rank_absent()
    snapshot.processes[0].activities = [replace(WRITES, tid=0, child_pid=7)]
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, diagnosis.findings[0].culprits) == ("hung", [2])
    assert "working" not in codes(diagnosis.findings[0])


def test_only_a_rank_that_cannot_come_is_proven_absent():
    assert diagnose(late()).findings[0].confidence == "likely"


@pytest.mark.parametrize(("tid", "state"), [(100, "slow"), (55, "hung")])
def test_pending_work_waits_only_for_the_thread_that_runs_the_steps(tid, state):
    step_ns = NOW_NS - 60 * SECOND
    server = replace(rank(0), progress=Progress(9, step_ns, step_ns, pending=3), measured_ns=NOW_NS)
    server.stacks.append(Stack(2, (Frame(f"{STDLIB}/shutil.py", 1, "copyfileobj"),), "uploader", tid=55))
    server.activities = [replace(WRITES, tid=tid)]
    diagnosis = diagnose(job(server))
    assert (diagnosis.state, diagnosis.findings[0].kind) == (state, "stall")
