"""Thousands of waiters in one thread. Each sends a server the requests that `mutex lock` would."""

from __future__ import annotations

import asyncio
import json
import os
import resource
from typing import Any

LOCK_ID = "crowded"
ARRIVALS_A_SECOND, ARRIVING_AT_ONCE = 100, 20
FRONT, HEARTBEAT = 40, 7


class Waiter:
    def __init__(self, port: int, name: str) -> None:
        self._port, attempt = port, os.urandom(16).hex()
        details = {"caller": ["ci", 1, "deploy.sh"], "work": [[attempt, True, 20]]}
        self._request = [attempt, [LOCK_ID], 1, 60, name, "", "host", None, False, True, details]
        self._kept: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def _ask(self, operation: str, **arguments: object) -> Any:
        payload = {"arguments": arguments, "format": 2}
        request = {"version": 3, "profile": None, "operation": operation, "payload": payload}
        pause = 0.1
        while True:
            reader, writer = self._kept or await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(json.dumps({**request, "keep": True}).encode() + b"\n")
            try:
                reply = json.loads(await reader.readline() or '{"ok": false, "retry": []}')
            except ConnectionError:
                reply = {"ok": False, "retry": []}
            self._kept = (reader, writer) if "keep" in reply and operation != "drop" else None
            if not self._kept:
                writer.close()
            if reply["ok"]:
                return reply["result"]
            if "retry" not in reply:
                raise SystemExit(reply["error"])
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    async def _take(self, waited: int) -> Any:
        return await self._ask("take", plan=[self._request, [LOCK_ID], [], [], waited, True])

    async def _sleep(self, turns: int) -> bool:
        """Says whether it was woken."""
        if turns <= FRONT:
            seconds = min(turns / 2, HEARTBEAT)
            return bool(await self._ask("pause", request=self._request, seconds=seconds))
        seconds = max(turns / FRONT, HEARTBEAT)
        while await self._ask("pause_far", request=self._request, seconds=seconds):
            pass
        return False

    async def take_turn(self, door: asyncio.Semaphore) -> None:
        async with door:
            state, taken = await self._take(0)
        while not taken:
            ahead = state[-1].get("ahead", 0)
            if not (woken := await self._sleep(ahead + 1)):
                state, _ = await self._ask("queue", request=self._request)
            if woken or not (state[2] or state[-1].get("ahead")):
                state, taken = await self._take(1)
        await self._ask("drop", locks=taken, ending="released")


def generate(port: int, waiters: int) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * waiters + 100), most_files))

    async def arrive(number: int, door: asyncio.Semaphore) -> None:
        await asyncio.sleep(number / ARRIVALS_A_SECOND)
        await Waiter(port, str(number)).take_turn(door)

    async def crowd() -> None:
        door = asyncio.Semaphore(ARRIVING_AT_ONCE)
        await asyncio.gather(*(arrive(number, door) for number in range(waiters)))

    asyncio.run(crowd())
