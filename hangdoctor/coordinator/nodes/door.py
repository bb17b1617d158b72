"""A port that only accepts. How a knock on it ends tells a lost coordinator from a lost machine."""

import contextlib
import socket
import threading
from collections.abc import Mapping
from functools import partial

from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.coordinator.nodes.messages import Door
from hangdoctor.model.nodes import Knock

_KNOCK_S = 1.2  # the kernel sends a lost SYN again after one second
AT_ONCE = 256


def _own_address(towards: str) -> tuple[socket.AddressFamily, str]:
    """Connecting a datagram socket sends nothing, and shows which of our addresses the route starts from."""
    family, kind, _, _, target = socket.getaddrinfo(towards, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return family, probe.getsockname()[0]


class OwnDoor:
    """Stays None where no port can be had. Looking a name up may block, so it is opened in the background."""

    def __init__(self, towards: str) -> None:
        self.address: Door | None = None
        self._listener: socket.socket | None = None
        threading.Thread(target=self._attend, args=(towards,), daemon=True).start()

    def _attend(self, towards: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            family, host = _own_address(towards)
            with socket.create_server((host, 0), family=family) as self._listener:
                self.address = host, self._listener.getsockname()[1]
                while True:
                    with contextlib.suppress(ConnectionError):
                        self._listener.accept()[0].close()

    def close(self) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)


def _knock(door: Door) -> Knock:
    try:
        socket.create_connection(door, _KNOCK_S).close()
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "unanswered"
    return "answered"


def knock(doors: Mapping[str, Door]) -> dict[str, Knock]:
    tasks = {sender: partial(_knock, door) for sender, door in list(doors.items())[:AT_ONCE]}
    return {
        sender: result for sender, result in gather(tasks, 2 * _KNOCK_S).items() if not isinstance(result, Unavailable)
    }


class KnownDoors:
    """A firewall also refuses and drops, so only a door that has once answered is evidence."""

    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._answered: dict[str, Door] = {}
        self._trying: threading.Thread | None = None

    def learn(self, doors: Mapping[str, Door | None]) -> None:
        new = {sender: door for sender, door in doors.items() if door and sender not in self._tried}
        if new and not (self._trying and self._trying.is_alive()):
            self._trying = threading.Thread(target=self._try, args=(dict(list(new.items())[:AT_ONCE]),), daemon=True)
            self._trying.start()

    def _try(self, doors: dict[str, Door]) -> None:
        self._tried.update(doors)
        self._answered.update(
            {sender: doors[sender] for sender, result in knock(doors).items() if result == "answered"}
        )

    def knock(self, senders: list[str]) -> dict[str, Knock]:
        return knock({sender: self._answered[sender] for sender in senders if sender in self._answered})
