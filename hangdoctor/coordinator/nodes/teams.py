"""Gives each launch that spans nodes a team, and keeps it until the other nodes need it no more."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.nodes.meeting import CannotMeet, find_venue, site_of
from hangdoctor.coordinator.settings import Settings

if TYPE_CHECKING:
    from hangdoctor.coordinator.nodes.team import Team


class Teams:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._complaints = say, set[str]()
        self._teams: dict[JobWatch, Team] = {}

    @property
    def active(self) -> "list[Team]":
        self._teams = {watch: team for watch, team in self._teams.items() if not team.is_done}
        return list(self._teams.values())

    def form(self, watch: JobWatch, settings: Settings) -> None:
        team = self._teams.get(watch)
        # Ranks register one by one, and rank 0 may not be the first.
        if team and (team.venue.meeting.is_host or not any(rank.identity.rank == 0 for rank in watch.ranks)):
            return
        try:
            venue = find_venue(site_of(watch), settings)
        except CannotMeet as error:
            venue = None
            if str(error) not in self._complaints:
                self._complaints.add(str(error))
                self._say(f"watching this node alone: {error}")
        if venue:
            from hangdoctor.coordinator.nodes.team import Team  # a job on one node loads none of it

            if team:
                team.close()
            self._teams[watch], watch.spans_nodes = Team(venue, watch), True

    def update(self, watch: JobWatch, is_over: bool) -> None:
        if team := self._teams.get(watch):
            team.share.refresh(is_over)

    def drop_all_but(self, watches: list[JobWatch]) -> None:
        """A watch goes without having ended when its processes turn out to belong to another."""
        for watch, team in self._teams.items():
            if watch not in watches and team.share.ended_s is None:
                team.close()

    def abandon_ended(self) -> None:
        """After an error of our own, which must not keep this process or the job's command from ending."""
        for watch, team in self._teams.items():
            if all(tracked.has_ended for tracked in watch.watched):
                team.close()
