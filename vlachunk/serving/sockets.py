"""The server's open sockets, and the memory that closed ones leave."""

import asyncio
import gc

from websockets.asyncio.server import ServerConnection

MAX_HANDSHAKES = 256  # under way at once
_COLLECT_AFTER_S = 0.25


class Sockets:
    def __init__(self) -> None:
        self.admitted: set[ServerConnection] = set()
        self._shaking_hands: dict[ServerConnection, None] = {}  # oldest first
        self._will_collect = False

    def admit(self, connection: ServerConnection) -> None:
        if connection in self._shaking_hands:  # unless it has gone already
            del self._shaking_hands[connection]
            self.admitted.add(connection)

    def abort_all(self) -> None:
        for connection in [*self._shaking_hands, *self.admitted]:
            connection.transport.abort()

    def connection_class(self) -> type[ServerConnection]:
        opened, closed = self._opened, self._closed

        class Tracked(ServerConnection):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                opened(self)

            def connection_lost(self, exc: Exception | None) -> None:
                closed(self)
                super().connection_lost(exc)

        return Tracked

    def _opened(self, connection: ServerConnection) -> None:
        self._shaking_hands[connection] = None
        if len(self._shaking_hands) > MAX_HANDSHAKES:  # so that silent sockets cannot keep a robot out
            del self._shaking_hands[oldest := next(iter(self._shaking_hands))]
            oldest.transport.abort()

    def _closed(self, connection: ServerConnection) -> None:
        self._shaking_hands.pop(connection, None)
        self.admitted.discard(connection)
        if not self._will_collect:
            self._will_collect = True
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_S, self._collect)

    def _collect(self) -> None:
        """A closed connection is a cycle that holds its buffers, and Python would seldom get round to it."""
        self._will_collect = False
        gc.collect()
