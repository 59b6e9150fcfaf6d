"""Makes processes by forking a Python that has already imported mutex.

Starting Python would take most of the campaign's time. A fork has a session, an environment,
clocks and connections of its own, and runs mutex.main() or blocks.serve().
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

BLOCKS = ["--blocks"]  # in place of mutex's arguments
MESSAGE_SIZE = 1 << 17


class Nursery:
    def __init__(self, copy: Path, env: dict[str, str]) -> None:
        """For the mutex.py in the folder `copy`."""
        self._line, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._turn = threading.Lock()
        bench = Path(__file__).resolve().parents[1]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "campaign.nursery", str(theirs.fileno())],
                env={**env, "PYTHONPATH": f"{bench}:{bench.parents[1] / 'tests'}"},
                cwd=copy,
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._line.settimeout(120)

    def ask(self, order: object, *descriptors: int) -> int:
        with self._turn:
            socket.send_fds(self._line, [json.dumps(order).encode()], descriptors)
            return int(self._line.recv(MESSAGE_SIZE))

    def close(self) -> None:
        self._process.communicate()
        self._line.close()


class Process:
    """A fork. It is reaped only by wait(), so until then its pid cannot become another's."""

    def __init__(self, nursery: Nursery, args: list[str], env: dict[str, str]) -> None:
        self._nursery, self._code = nursery, 0
        self._reaping = threading.Lock()
        (its_input, orders), (lines, its_output) = os.pipe(), os.pipe()
        self._pid = nursery.ask([args, env], its_input, its_output)
        os.close(its_input)
        os.close(its_output)
        self.input = os.fdopen(orders, "wb", buffering=0)
        self.output = os.fdopen(lines, errors="replace")

    def signal(self, number: int, whole_group: bool = False) -> None:
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._pid:
                os.kill(-self._pid if whole_group else self._pid, number)

    def wait(self) -> int:
        """Only for one that has closed its output or been killed: all others wait meanwhile."""
        with self._reaping:
            if self._pid:
                self._code, self._pid = self._nursery.ask(self._pid), 0
        return self._code


def _become(args: list[str], env: dict[str, str], descriptors: list[int]) -> None:
    import mutex
    from campaign import blocks

    os.setsid()
    os.chdir(env["HOME"])
    for standard, descriptor in enumerate([*descriptors, descriptors[1]]):
        os.dup2(descriptor, standard)
    for descriptor in descriptors:
        os.close(descriptor)
    # Anew: those of the nursery may believe that they can seek.
    sys.stdout, sys.stderr = (os.fdopen(standard, "w", 1, closefd=False) for standard in (1, 2))
    os.environ.clear()
    os.environ.update(env)
    if "CAMPAIGN_SKEW" in env:
        importlib.import_module("campaign.skew.sitecustomize")
    sys.argv = ["mutex", *args]
    if args == BLOCKS:
        blocks.serve()
    else:
        mutex.main()


def _serve(line: socket.socket) -> None:
    """Until its input closes. An order is a pid to reap, or what a new fork is to be."""
    import select

    from support.warm import IMPORTED_LATE

    for name in (*IMPORTED_LATE, "ctypes", "getpass", "logging", "selectors", "campaign.blocks"):
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page, to collect nothing
    while 0 not in select.select([0, line.fileno()], [], [])[0]:
        message, descriptors, *_ = socket.recv_fds(line, MESSAGE_SIZE, 2)
        order: Any = json.loads(message)
        if isinstance(order, int):
            answer = os.waitstatus_to_exitcode(os.waitpid(order, 0)[1])
        elif not (answer := os.fork()):
            line.close()
            _become(order[0], order[1], descriptors)
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        line.send(b"%d" % answer)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
