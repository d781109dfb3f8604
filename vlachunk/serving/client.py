"""The executor's end of a server. A thread has the network, so that no tick waits for it."""

import asyncio
import atexit
import random
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from vlachunk.control.background import start_thread
from vlachunk.control.boundary import Blueprint
from vlachunk.control.messages import Cancel, Failure, Message, Prepare, Request, as_vlachunk_error
from vlachunk.control.runners import QueueRunner
from vlachunk.errors import PolicyError
from vlachunk.serving.address import read_address
from vlachunk.serving.link import Link, LostError
from vlachunk.serving.protocol import Hello

RECONNECT_S = 10.0  # for a caller that waits, as an executor does before a run
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 0.5
_GOODBYE_S = 1.0


class RemoteRunner(QueueRunner):
    """It connects when there is something to send, and again whenever the connection was lost."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._address = read_address(blueprint.arguments["source"])
        self._identity: str | None = blueprint.arguments.get("identity")
        self._link: Link | None = None
        self._pause_s, self._jitter = _FIRST_PAUSE_S, random.Random()
        self._unsent: deque[Message] = deque()
        self._has_unsent = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._send_all())
        self._thread = start_thread(self._network)
        atexit.register(self._say_goodbye)

    def greet(self) -> Hello:
        """Connect now, and wait for what the server says of itself."""
        greeted: Future[Link] = asyncio.run_coroutine_threadsafe(self._connected(), self._loop)
        try:
            return greeted.result().hello
        except LostError as error:
            raise PolicyError(str(error)) from None

    def send(self, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._queue, message)

    def close(self) -> None:
        with suppress(RuntimeError):  # it is closed already
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _network(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        if self._link:
            self._loop.run_until_complete(self._link.close())
        self._loop.close()
        atexit.unregister(self._say_goodbye)

    def _say_goodbye(self) -> None:
        """Or the server would log the end of this program as a lost connection."""
        self.close()
        self._thread.join(_GOODBYE_S)

    def _queue(self, message: Message) -> None:
        """Any message replaces a request that has yet to go. Only a reset must still be sent."""
        resets = [each for each in self._unsent if isinstance(each, Prepare)][-1:]
        self._unsent = deque([message] if isinstance(message, Prepare) else [*resets, message])
        self._has_unsent.set()

    async def _send_all(self) -> None:
        while True:
            await self._has_unsent.wait()
            if self._link:
                await self._link.wait_for_its_turn()
            message = self._unsent.popleft()
            if not self._unsent:
                self._has_unsent.clear()
            if isinstance(message, Cancel):
                if self._link and self._link.is_open:
                    await self._link.send(message)
                continue
            try:
                await (await self._connected_for(message)).send(message)
            except Exception as error:
                self._replies.put(Failure(message.id, as_vlachunk_error(error)))

    async def _connected_for(self, message: Prepare | Request) -> Link:
        """A request gets one try, so that the robot asks again with a newer observation."""
        give_up_s = time.monotonic() + RECONNECT_S * isinstance(message, Prepare)
        while True:
            try:
                return await self._connected()
            except LostError:
                # With jitter, or the robots of a lost server would all come back at once.
                await asyncio.sleep(self._pause_s * self._jitter.uniform(0.5, 1))
                self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
                if time.monotonic() >= give_up_s:
                    raise

    async def _connected(self) -> Link:
        if self._link and self._link.is_open:
            return self._link
        link = await Link.open(self._address, self._replies.put)
        if self._identity not in (None, link.hello.identity):
            await link.close()
            raise PolicyError(
                f"The server at {self._address.url} came back with another model, or with other settings "
                f"that change its actions. It now has {link.hello.name!r}. Load the policy again to use it."
            )
        self._link, self._identity, self._pause_s = link, link.hello.identity, _FIRST_PAUSE_S
        return link
