"""`hangdoctor watch`."""

import contextlib
import signal
import sys

import click

from hangdoctor.cli import common
from hangdoctor.journal.options import checked
from hangdoctor.model.errors import InputError


@click.command()
@click.argument("pids", metavar="PID...", type=int, nargs=-1, required=True)
@click.option("--metrics", metavar="URL", required=True, help="The engine's Prometheus endpoint.")
@click.option(
    "--stall-after",
    type=float,
    metavar="SECONDS",
    envvar="HANGDOCTOR_STALL_AFTER",
    help="How long pending work may go without progress.  [default: 15 to 120, from the server's own history]",
)
@common.out_option
@common.json_option
@common.on_hang_exec_option
@common.no_pause_option
@common.nccl_ras_option
@click.option("--once", is_flag=True, help="Stop after the first fault.")
def watch(
    pids: tuple[int, ...],
    metrics: str,
    stall_after: float | None,
    out: str,
    as_json: bool,
    on_hang_exec: str | None,
    no_pause: bool,
    nccl_ras: bool,
    once: bool,
) -> None:
    """Watch a running server through its metrics, and diagnose it when it stalls or slows down.

    \b
        hangdoctor watch 4242 --metrics http://127.0.0.1:8000/metrics

    Needs no agent and no restart. Runs until the server ends or you press Ctrl-C.
    Exits 0 if it saw no fault, 3 if it saw one, and 1 for an error.
    """
    common.require_linux("watch")
    nccl_ras = common.wants_ras(nccl_ras)
    try:
        checked(stall_after, on_hang_exec=on_hang_exec)
    except ValueError as error:
        raise click.UsageError(str(error).replace("stall_after", "--stall-after")) from None
    from hangdoctor.coordinator import actions
    from hangdoctor.coordinator.incident import Incident
    from hangdoctor.coordinator.server_watch import ServerWatch

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    endpoint, saw_fault, hooks = common.open_endpoint(metrics), False, []
    try:
        server = ServerWatch(pids, endpoint, stall_after, may_pause=not no_pause)
    except InputError as error:
        raise common.Failure(error) from None
    common.say(f"watching {endpoint.served().engine}; Ctrl-C stops this and leaves the server running")
    with contextlib.suppress(KeyboardInterrupt):
        for event in server.events():
            if not isinstance(event, Incident):
                common.say(event.text)
                continue
            saw_fault = True
            bundle = common.save_and_show(event, out, as_json, nccl_ras and event.diagnosis.state == "hung")
            if bundle and on_hang_exec:
                hooks.append(actions.start_hook(on_hang_exec, bundle))
            if once:
                break
        else:
            common.say("the server has ended")
        actions.wait_for_hooks(hooks, common.say)
    sys.exit(common.FAULT_FOUND if saw_fault else 0)
