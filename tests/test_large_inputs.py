"""Long input and long histories cost little. The limits are on processor time and memory."""

import contextlib
import json
import sqlite3
import sys

import pytest

from support.postgres import sql

ENTRIES = 45_000
# Runs a command, and adds its peak memory in KiB to its standard error.
MEASURED = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"""


def fill_history(cli):
    """Entry n is n seconds old, but each three share their instant, as those of --all do."""
    url = cli.env["MUTEX_DATABASE_URL"]
    if cli.store == "sqlite":
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite://"))) as db:
            db.executescript(f"""
                WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < {ENTRIES})
                INSERT INTO history (id, token, reason, created, waited, ends, ending)
                SELECT 'id' || (n % 3), n, '', at, 0, at + 1, 'released'
                FROM (SELECT n, (strftime('%s') - n / 3 * 3) * 1000 AS at FROM t)""")
    else:
        sql(
            url,
            f"""INSERT INTO releasetools_mutex_history
              (id, created_at, ends_at, ending, token, attempt, reason, waited_ms, renewing)
            SELECT 'id' || n % 3, at, at + interval '1 ms', 'released', n, '', '', 0, false
            FROM generate_series(1, {ENTRIES}) n, LATERAL (SELECT
              date_trunc('second', now() AT TIME ZONE 'UTC') - n / 3 * interval '3 s' AS at) t;
            ANALYZE""",
        )


@pytest.mark.parametrize("queued", ["sqlite", "postgres", "server"], indirect=True)
def test_a_long_history_is_printed_without_being_held_in_memory(queued):
    queued.run("list")
    fill_history(queued)
    queued.command = [sys.executable, "-ISc", MEASURED, *queued.command]
    short, long = (queued.run("history", "--limit", limit, "--json") for limit in (1, 1_000_000))
    report = json.loads(long.stdout)
    assert report["count"] == ENTRIES
    assert sorted(entry["token"] for entry in report["entries"]) == list(range(1, ENTRIES + 1))
    assert int(long.stderr) - int(short.stderr) < 40 * 1024  # all at once, they take over 100 MiB


@pytest.mark.parametrize("piece", ["://:", "password=", "1s"])
def test_refusing_long_input_takes_no_longer_than_reading_it(local, piece):
    text = piece * (100_000 // len(piece)) + "\x01"
    local.command = ["sh", "-c", 'ulimit -t 3; exec "$@"', "sh", *local.command]
    for words in (["lock", "x", "-e", text], ["lock", text], [text], ["list", f"--{text}"]):
        local.run(*words, "--json", code=2)
    local.run("list", env={"MUTEX_DATABASE_URL": f"postgres://u@[{text}]:x/d"}, code=3)
