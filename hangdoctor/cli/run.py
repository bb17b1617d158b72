"""`hangdoctor run`."""

import os
import sys

import click

from hangdoctor.cli.common import Failure, nccl_ras_option, on_hang_exec_option, require_linux
from hangdoctor.coordinator import settings
from hangdoctor.journal.options import ON_HANG, checked


def _check_out(out: str) -> None:
    """Better now than at the hang. The folder itself is made only for a bundle."""
    existing = os.path.abspath(out)
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"{existing} is not a folder that you can write to; choose another --out")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--stall-after",
    type=float,
    metavar="SECONDS",
    help="How long ranks may wait before it is a hang.  [default: 15 to 120, from the job's own history]",
)
@click.option("--out", metavar="DIR", help=f"The folder for bundles.  [default: {settings.DEFAULT_OUT}]")
@click.option(
    "--on-hang",
    type=click.Choice(ON_HANG),
    help="kill ends the job once the bundle is safe.  [default: report]",
)
@on_hang_exec_option
@click.option(
    "--phase-budget",
    multiple=True,
    metavar="NAME=SECONDS",
    help="A named phase's own threshold. May be repeated.",
)
@click.option("--listen", metavar="[HOST:]PORT", help="Serve /healthz and /metrics there; with no host, on loopback.")
@click.option(
    "--join",
    metavar="HOW",
    help="How a job's nodes meet: auto, store, off, a directory that all share, or SCHEME://PLACE.  [default: auto]",
)
@click.option("--job-id", metavar="TEXT", help="Equal on all nodes of this job, where the launcher gives no name.")
@nccl_ras_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    stall_after: float | None,
    out: str | None,
    on_hang: str | None,
    on_hang_exec: str | None,
    phase_budget: tuple[str, ...],
    listen: str | None,
    join: str | None,
    job_id: str | None,
    nccl_ras: bool,
    command: tuple[str, ...],
) -> None:
    """Run a job, and report when it hangs or a rank dies.

    \b
        hangdoctor run -- torchrun --nproc-per-node 4 train.py

    Exits as the job did, or with 3 if hangdoctor ended it.
    """
    require_linux("run")
    from hangdoctor.coordinator.supervisor import Supervisor, exit_as, run_unwatched

    try:
        budgets = settings.parse_budgets(phase_budget)
        options = checked(stall_after, out, on_hang, on_hang_exec, budgets, listen, nccl_ras or None, join, job_id)
        if complaints := settings.from_environment()[1]:
            raise ValueError(complaints[0])
        if out is not None:
            _check_out(out)
    except ValueError as error:
        raise click.UsageError(str(error).replace("stall_after", "--stall-after")) from None
    try:
        try:
            supervisor = Supervisor(options)
        except OSError as error:
            run_unwatched(command, f"cannot make a folder for the journals ({error}); set HANGDOCTOR_TMPDIR to another")
        status = supervisor.run(command)
    except OSError as error:  # with the statuses that a shell gives
        missing = isinstance(error, FileNotFoundError)
        is_script = not missing or os.path.isfile(command[0])
        hint = "to run a script, put python or torchrun before it" if is_script else "check the name and PATH"
        Failure(f"cannot run {command[0]}: {error.strerror}; {hint}").show()
        status = 127 if missing else 126
    sys.exit(exit_as(status))
