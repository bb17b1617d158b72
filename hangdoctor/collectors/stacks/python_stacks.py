"""The best Python stacks of a process that has an agent: py-spy's, or else the agent's own."""

from collections.abc import Iterator

from hangdoctor.collectors.deadline import Deadline, Unavailable
from hangdoctor.collectors.memory.symbols import mapped_files
from hangdoctor.collectors.source import Agent, Result, Source, Stage, Target, Update
from hangdoctor.collectors.stacks import agent_stacks, pyspy
from hangdoctor.model.code import Stack
from hangdoctor.model.snapshot import Gap, Process

_PYSPY_S = 1.0
_SIGNAL_S = 0.5
_MAX_CHILDREN = 16


def _from_pyspy(pid: int, agent: Agent) -> list[Stack]:
    if stacks := agent_stacks.without_responder(pyspy.read_stacks(pid, _PYSPY_S)):
        return agent.add_stack_history(stacks)
    raise Unavailable("no thread is running Python")


def _has_no_python(process: Process) -> bool:
    """The coordinator writes the journal of a process that has no agent, whatever its language."""
    if "python" in process.versions:
        return False
    try:
        return not any(name.startswith(("python", "libpython")) for name in mapped_files(process.pid, "python"))
    except OSError:
        return False


class PythonStacks(Source):
    name = "Python stacks from py-spy"
    stages = (Stage.ACTIVITY,)
    timeout_s = 3.0
    per_process = True

    def select(self, target: Target) -> list[Process]:
        with_agent = [process for process in super().select(target) if process.pid in target.agents]
        return with_agent[: len(target.snapshot.watched) + _MAX_CHILDREN]

    def collect(self, target: Target, deadline: Deadline) -> Iterator[Result]:
        for process in target.processes:
            if _has_no_python(process):
                continue
            agent = target.agents[process.pid]
            try:
                yield Update(process, stacks=(stacks := _from_pyspy(process.pid, agent)))
                if process.gil_held and pyspy.shares_gil(process.pid, stacks):
                    yield Update(process, gil_held=False)
            except Unavailable as error:
                if not process.stacks and not process.gil_held:
                    raise
                yield Gap(self.name, f"{error}; the agent was asked for them instead", process.pid)
                if not process.stacks:
                    yield self._by_signal(process, agent)

    def _by_signal(self, process: Process, agent: Agent) -> Result:
        try:
            return Update(process, stacks=agent.read_stacks_by_signal(_SIGNAL_S))
        except Unavailable as error:
            return Gap("Python stacks", str(error), process.pid)
