"""Time and memory of `stats` and `history` on a long history of 50 ids.

tests/with-tools python contrib/bench/reports.py [ENTRIES]
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from rig import INSTALLED, client, show

from support.past import Hold, write_past
from support.postgres import Postgres, sql

PERIOD = 6 * 86400
# A child's peak memory starts at its parent's, so a small process stands in between.
METER = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(bool(status))"""


def holds(entries: int) -> Iterator[Any]:
    chance, details = random.Random(1), {"caller": ["ci", 4242, "deploy.sh"], "work": {}}
    for number in range(entries):
        ago, held = PERIOD * (1 - number / entries) + 60, chance.uniform(1, 25)
        url, waited = f"https://ci.example/runs/{number}", chance.expovariate(1 / 30)
        yield Hold(f"job/{number % 50}", ago, held, waited, "ci", "deploy", url, details)


def measure(store: str, url: str, entries: int) -> None:
    with client(url) as cli:
        cli.run("lock", "first-use")
        write_past(url, holds(entries))
        if url.startswith("postgres"):
            sql(url, "VACUUM ANALYZE")
        for command in (
            "stats --json",
            "stats --html page.html",
            f"history --json --limit {entries}",
        ):
            argv = [sys.executable, "-c", METER, *INSTALLED, *command.split()]
            started = time.perf_counter()
            cpu, peak = map(
                float, subprocess.check_output(argv, env=cli.env, cwd=cli.folder).split()
            )
            seconds, load = time.perf_counter() - started, os.getloadavg()[0]
            figures = f"{seconds:.1f} s ({cpu:.1f} s of CPU), {peak:.0f} MiB"
            show(f"{store}: {command}", f"{figures}, load average {load:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", type=int, nargs="?", default=1_000_000)
    entries = parser.parse_args().entries
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", f"sqlite://{folder}/locks.db", entries)
    with Postgres() as postgres:
        measure("PostgreSQL", postgres.url(), entries)


if __name__ == "__main__":
    main()
