"""What a plugin implements to carry messages between the nodes of a job."""

from hangdoctor.model.exchange import Exchange, Meeting

__all__ = ["Exchange", "Meeting"]
