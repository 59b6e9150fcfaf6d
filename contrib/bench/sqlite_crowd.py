"""What a crowd of waiters on one SQLite file costs, and how fast it is served.

tests/with-tools python contrib/bench/sqlite_crowd.py [IDLERS [CROWD]]

It starts 500 waiters, so it needs Linux, several GiB and a machine that is otherwise idle.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rig import INSTALLED, Command, client, show

from support.processes import until

WINDOW = 20  # seconds; several heartbeats
PATIENCE = 120  # seconds for the whole crowd to be served
BATCH = 20  # waiters that start at once


def processor_seconds(pids: Sequence[int]) -> float:
    """Of these processes and their guards, in all their threads."""
    nanoseconds = 0
    for pid in pids:
        for task in Path(f"/proc/{pid}/task").iterdir():
            nanoseconds += int((task / "schedstat").read_text().split()[0])
    guards = [int(guard) for pid in pids for guard in children(pid)]
    return nanoseconds / 1e9 + (processor_seconds(guards) if guards else 0)


def children(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def line_up(mutex: Any, waiters: list[subprocess.Popen[bytes]], size: int) -> None:
    """Adds waiters until there are so many."""
    waiter = Command([*INSTALLED, "lock", "crowd", "-q", "-w", "forever", "--", "true"], mutex.env)

    def all_queued() -> bool:
        for each in waiters:
            if each.poll() is not None:
                waiter.finish(each)  # which says why it failed
        return len(mutex.json("status", "crowd")["waiters"]) == len(waiters)

    while len(waiters) < size:
        waiters.extend([waiter.start() for _ in range(min(BATCH, size - len(waiters)))])
        until(all_queued, PATIENCE)


def measure_idling(waiters: Sequence[subprocess.Popen[bytes]]) -> None:
    pids = [waiter.pid for waiter in waiters]
    before, started = processor_seconds(pids), time.monotonic()
    time.sleep(WINDOW)
    share = (processor_seconds(pids) - before) / (time.monotonic() - started)
    show(f"{len(pids)} idle waiters, share of one core", f"{share:.1%}")


def measure_serving(mutex: Any, waiters: Sequence[subprocess.Popen[bytes]]) -> None:
    started = time.monotonic()
    mutex.run("unlock", "crowd")
    while any(each.poll() is None for each in waiters) and time.monotonic() < started + PATIENCE:
        time.sleep(0.1)
    elapsed = time.monotonic() - started
    served = sum(waiter.poll() == 0 for waiter in waiters)
    show(f"{len(waiters)} waiters, served", f"{served} in {elapsed:.1f} s")
    show(f"{len(waiters)} waiters, served a second", f"{served / elapsed:.1f}")


def main(idlers: int = 200, crowd: int = 500) -> None:
    waiters: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder, client(f"sqlite://{folder}/locks.db") as mutex:
        try:
            mutex.run("lock", "crowd", "-e", "1h")
            line_up(mutex, waiters, idlers)
            measure_idling(waiters)
            line_up(mutex, waiters, crowd)
            measure_serving(mutex, waiters)
        finally:
            for waiter in waiters:
                waiter.kill()
                waiter.wait()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
