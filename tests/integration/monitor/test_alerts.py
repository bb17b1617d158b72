"""`--notify`, and the variables of `--on-hang-exec`. Every request goes to a server on loopback."""

import os
import socket
import subprocess
import sys
import time
import zipfile

from support.in_job import steps
from support.jobs import HANGDOCTOR, cli, wait_for
from support.ports import free_port
from support.report_cases import hung
from support.webhook import TOKEN

import hangdoctor
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.monitor.alerts import sender
from hangdoctor.monitor.alerts.message import about_incident, about_recovery
from hangdoctor.monitor.alerts.notifier import Notifier
from hangdoctor.monitor.incident import Incident


def incident(headline="rank 1 never called all_reduce"):
    diagnosis = diagnose(snapshot := hung())
    diagnosis.findings[0].headline = headline
    return Incident(snapshot, diagnosis)


def test_a_hang_and_its_recovery_send_one_message_each(start, webhook):
    def job(rank):
        hangdoctor.enable(notify=os.environ["OVERRIDDEN"])
        steps(4)
        os.write(1, f"alerts go to {os.environ['HANGDOCTOR_NOTIFY']}\n".encode())  # prints of two ranks interleave
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.1)
        steps(1)

    run = ["--stall-after=2", "--notify", webhook.url + "?sig=a%2Bb", "--on-hang-exec=env > v; mv v variables; true"]
    job = start(job, 2, run=run, env={"OVERRIDDEN": webhook.address})
    job.finding("absent", [1])
    job.wait_for(lambda: webhook.messages and (job.folder / "variables").exists())
    journals = b"".join(path.read_bytes() for path in job.journals.iterdir())
    (job.folder / "go").touch()
    assert job.wait() == 0 and webhook.states == ["hung", "recovered"]
    assert set(webhook.paths) == {f"/hook/{TOKEN}?sig=a%2Bb"}
    alert, recovery = webhook.messages
    assert (alert["kind"], alert["culprits"], alert["bundle"]) == ("absent", [1], str(job.bundles[0]))
    assert alert["incident"] == recovery["incident"]
    with zipfile.ZipFile(job.bundles[0]) as bundle:
        saved = b"".join(map(bundle.read, bundle.namelist()))
    assert b"alerts go to ***" in saved
    assert TOKEN.encode() not in saved + journals and TOKEN not in job.stderr + str(webhook.messages)
    variables = set((job.folder / "variables").read_text().splitlines())
    expected = ("STATE=hung", "KIND=absent", "CULPRITS=1", f"CULPRIT_HOSTS={socket.gethostname()}")
    assert {f"HANGDOCTOR_{entry}" for entry in expected} <= variables


def test_the_keyword_reaches_a_running_coordinator_and_a_crash_is_sent_before_run_exits(start, webhook):
    def job(rank):
        hangdoctor.enable(notify=sys.argv[-1] + " nonsense://x")
        steps(4)
        while not os.path.exists("crash"):
            time.sleep(0.1)
        if rank == 1:
            os._exit(1)
        steps(1)

    job = start(job, 2, flags=[webhook.url])
    job.wait_for(lambda: "to URL 2" in job.stderr)  # the coordinator has read the URLs, which needs a live rank
    (job.folder / "crash").touch()
    assert job.wait() != 0 and webhook.states == ["failed"] and webhook.messages[0]["culprits"] == [1]
    assert job.snapshot().ranks[0].command[-1] == "***"


_NODE = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(6):
    while step == 4 and dist.get_rank() == 1 and not os.path.exists("go"):
        time.sleep(0.1)
    dist.barrier()
dist.destroy_process_group()
"""


def test_two_nodes_send_one_message_in_all(tmp_path, webhook):
    run = [*HANGDOCTOR, "run", "--stall-after=3", "--join=./shared", "--job-id=two", "--notify", webhook.url]
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment = os.environ | world | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*run, "--", sys.executable, "-c", _NODE], cwd=tmp_path, env=environment | {"RANK": rank})
        for rank in "01"
    ]
    wait_for(lambda: webhook.messages)
    (tmp_path / "go").touch()
    wait_for(lambda: all(node.poll() is not None for node in nodes))
    assert webhook.states == ["hung", "recovered"] and webhook.messages[0]["culprits"] == [1]


def test_a_healthy_job_sends_nothing_and_a_bad_url_is_said(start, webhook):
    job = start(healthy, 2, env={"HANGDOCTOR_NOTIFY": f"{webhook.url} nonsense://{TOKEN}"})
    assert job.wait() == 0 and not webhook.messages and not job.bundles
    assert job.stderr.count("to URL 2: the URL is not valid") == 1 and TOKEN not in job.stderr


def healthy(rank):
    steps(4)


def test_without_apprise_the_job_runs_and_only_the_variable_has_the_url(tmp_path, monkeypatch, webhook):
    (tmp_path / "apprise.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = cli("run", "--notify", webhook.url, "--", "env")
    assert done.returncode == 0 and "pip install --upgrade apprise" in done.stderr
    with_url = [line for line in done.stdout.splitlines() if TOKEN in line or TOKEN.encode().hex() in line]
    assert with_url == [f"HANGDOCTOR_NOTIFY={webhook.url}"]


def test_a_server_that_never_answers_is_given_up(webhook):
    webhook.may_answer.clear()
    said = []
    notifier = Notifier(said.append, timeout_s=2)
    notifier.use(webhook.url)
    notifier.report("job", incident(), None, is_additional=False)
    while notifier.is_sending:
        notifier.wait()
    assert len(said) == 1 and "did not finish" in said[0]


def test_a_bad_url_is_not_said_of_the_good_one(webhook):
    said = []
    notifier = Notifier(said.append)
    notifier.use(f"{webhook.url} nonsense")
    notifier.report("job", incident(), None, is_additional=False)
    while notifier.is_sending:
        notifier.wait()
    assert len(webhook.messages) == 1
    assert [line.partition(":")[0].endswith(" to URL 2") for line in said] == [True, True]


def test_a_refusal_is_said_without_the_url(webhook):
    webhook.status = 403
    why = sender.send(sender.service_for(webhook.url), about_incident(incident(), None, "id"))
    assert "403" in why and TOKEN not in why


def test_text_from_the_job_is_no_markup_in_slack(webhook):
    slack = sender.service_for("https://hooks.slack.com/services/T0/B0/X0")
    slack.webhook_url = webhook.address
    assert not sender.send(slack, about_incident(incident("<!channel> <@U1> @here *b*\nBundle: x"), None, "id"))
    (payload,) = webhook.messages
    text = payload["attachments"][0]["text"]
    assert payload["mrkdwn"] is False and "&lt;!channel&gt;" in text
    assert "<" not in text and "@here" not in text and text.count("\nBundle") == 1


def test_a_recovery_resolves_the_pagerduty_incident(webhook, monkeypatch):
    from apprise.plugins import pagerduty

    for region in pagerduty.PAGERDUTY_API_LOOKUP:
        monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, region, webhook.address)
    alert = about_incident(incident(), None, "id")._replace(body="long " * 400)
    for message in (alert, about_recovery(alert, "it goes on")):
        assert not sender.send(sender.service_for("pagerduty://routing@api"), message)
    assert [(m["event_action"], m["dedup_key"]) for m in webhook.messages] == [("trigger", "id"), ("resolve", "id")]
    assert len(webhook.messages[0]["payload"]["summary"]) <= 1024
