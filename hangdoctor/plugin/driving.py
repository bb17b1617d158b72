"""For a driver whose workers are started by a cluster's own daemons, and so inherit nothing from it."""

from hangdoctor.agent import api


def drive(title: str, join: str = "") -> dict[str, str]:
    """Has this process watched as one that starts workers.

    Args:
        title: What reports call it, unless it is a rank or has said what it is.
        join: Where the nodes meet unless the user has chosen, as `scheme://place`. Only the job's own driver gives it.

    Returns:
        With `join`, the variables that each worker must be started with. They hold no secret.
    """
    if not api.marks:
        return {}
    from hangdoctor.agent import driving

    return driving.drive(api.marks, title, join)


def follow(join: str) -> None:
    """Makes this worker part of the job whose variables it was started with. `join` is as this node spells it."""
    if api.marks:
        from hangdoctor.agent import driving

        driving.follow(join)
