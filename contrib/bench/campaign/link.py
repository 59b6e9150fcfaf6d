"""One client's own way to its store, which can be cut without anybody else noticing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from support.proxy import Proxy


class Link:
    """A relay for each port of a route: none for a file, and two for a URL with two hosts."""

    def __init__(self, relays: Sequence[Proxy]) -> None:
        self._relays = relays
        self.ports: tuple[int, ...] = tuple(relay.port for relay in relays)

    @property
    def lost(self) -> int:
        return sum(relay.lost for relay in self._relays)

    def silence(self) -> None:
        for relay in self._relays:
            relay.silence()

    def restore(self) -> None:
        for relay in self._relays:
            relay.restore()

    def lose_reply(self, marker: bytes) -> None:
        for relay in self._relays:
            relay.lose_reply(marker)


@contextlib.contextmanager
def linked(ports: Sequence[int]) -> Iterator[Link]:
    with contextlib.ExitStack() as stack:
        yield Link([stack.enter_context(Proxy(port)) for port in ports])
