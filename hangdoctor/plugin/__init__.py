"""What a plugin uses to describe an engine. Without the agent, all of it does nothing."""

from hangdoctor.plugin.channels import Group, Queue, name_group, waiting_for
from hangdoctor.plugin.description import Around, Metrics, Plugin
from hangdoctor.plugin.driving import drive, follow
from hangdoctor.plugin.exchange import Exchange, Meeting
from hangdoctor.plugin.serving import Requests, identify, stopping

__all__ = [
    "Around",
    "Exchange",
    "Group",
    "Meeting",
    "Metrics",
    "Plugin",
    "Queue",
    "Requests",
    "drive",
    "follow",
    "identify",
    "name_group",
    "stopping",
    "waiting_for",
]
