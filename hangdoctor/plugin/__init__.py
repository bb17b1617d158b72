"""What a plugin uses to describe an engine. Without the agent, all of it does nothing."""

from hangdoctor.plugin.channels import Group, Queue, name_group, waiting_for
from hangdoctor.plugin.description import Metrics, Plugin
from hangdoctor.plugin.serving import Requests, identify, stopping

__all__ = ["Group", "Metrics", "Plugin", "Queue", "Requests", "identify", "name_group", "stopping", "waiting_for"]
