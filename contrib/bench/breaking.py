"""How soon a broken holder hears, on each store.

tests/with-tools python contrib/bench/breaking.py
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from typing import Any

from rig import ROOT, client, show

from support.github import GitHub
from support.postgres import Pgbouncer, Postgres

sys.path.append(str(ROOT))

ROUNDS = 8
PROGRAM = "trap 'echo $EPOCHREALTIME; exit' TERM; echo running >&2; sleep 600 & wait"


def delays(label: str, cli: Any) -> None:
    """From the call of break_lock to the program's SIGTERM."""
    import mutex

    samples = []
    with cli.in_this_process(), mutex.Client() as oncall:
        for turn in range(ROUNDS):
            holder = cli.start("lock", "x", "--", "bash", "-c", PROGRAM).said("running")
            oncall.status("x")  # so that connecting is not counted
            time.sleep(turn * 0.57)  # at different points between two of the holder's checks
            asked = time.time()
            oncall.break_lock("x", "a benchmark")
            holder.wait()
            samples.append(float(holder.stdout) - asked)
    show(label, f"median {statistics.median(samples):.2f} s, longest {max(samples):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, client(f"sqlite://{folder}/locks.db") as cli:
        delays("SQLite", cli)
    with Postgres() as cluster, Pgbouncer(cluster.url()) as pooler:
        with client(cluster.url()) as cli:
            delays("PostgreSQL", cli)
            cli.serve()
            delays("through the server", cli)
        with client(pooler.pooled(cluster.url())) as cli:
            delays("through PgBouncer in transaction mode", cli)
    with GitHub() as github, client(github.url) as cli:
        cli.env.update(github.env)
        delays("git refs, on the tests' stand-in", cli)
