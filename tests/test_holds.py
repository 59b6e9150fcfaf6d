"""--max-hold stops a program that runs too long, and --min-hold runs a job once per period."""

import signal

import pytest

from support.cli import got
from support.oncall import (
    crash,
    history,
    instant,
    on,
    on_each_database,
    on_each_store,
    slow_holder,
    status,
    successor,
)

HOURLY = ("try-lock", "x", "--min-hold", "55m", "-E", "0", "-q")


def held_for(cli):
    record = status(cli)["lock"]
    return instant(record["expiresAt"]) - instant(record["createdAt"])


@on("sqlite", "postgres", "github")
def test_max_hold_stops_the_program_then_releases_and_exits_124(anywhere):
    holder = slow_holder(anywhere, "x", "-e", "1h", "--max-hold", "3")
    check = f"kill -0 {got(holder)[2]} && echo overlap || echo alone"
    assert anywhere.run("lock", "x", "-i", "1", "--", "sh", "-c", check).stdout == "alone\n"
    assert holder.wait() == 124 and "cleaned up" in holder.stdout
    assert "--max-hold" in holder.stderr and "lost" not in holder.stderr


def test_max_hold_renews_until_a_stubborn_program_and_its_children_are_killed(local):
    stubborn = 'trap "" TERM; sleep 170 & echo "got x token 1 pid $! ."; wait'
    holder = local.start("lock", "x", "-e", "9", "--max-hold", "3", "--", "sh", "-c", stubborn)
    waiter = successor(local, [got(holder)[2]], "x")
    assert (holder.wait(), waiter.wait(), waiter.stdout) == (124, 0, "alone\n")
    assert history(local)[0]["ending"] == "released"


@pytest.mark.parametrize("option", ["--no-renew", "--on-lost=warn"])
def test_max_hold_stops_even_a_program_that_a_loss_would_not(local, option):
    local.run("lock", "x", "--max-hold", "1", option, "--", "sleep", "170", code=124)
    local.run("status", "x", code=4)


def test_max_hold_counts_from_the_acquisition_and_leaves_a_quick_program_alone(local):
    local.run("lock", "x", "-e", "4")
    local.run("lock", "x", "--max-hold", "3", "--", "sh", "-c", "exit 7", code=7)


@on_each_store
def test_a_job_runs_once_a_period_and_the_losers_print_nothing(anywhere):
    racers = [anywhere.start(*HOURLY, "--", "echo", "ran") for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert "".join(racer.stdout + racer.stderr for racer in racers) == "ran\n"
    late = anywhere.run(*HOURLY, "--", "echo", "ran")
    assert late.stdout + late.stderr == ""
    assert held_for(anywhere) == pytest.approx(55 * 60, abs=0.01)

    assert "Stopping" not in anywhere.run("unlock", "x").stderr
    assert anywhere.run(*HOURLY, "--", "sh", "-c", "echo ran; exit 7", code=7).stdout == "ran\n"
    assert anywhere.run(*HOURLY, "--", "echo", "ran").stdout == ""


@on("sqlite", "postgres", "github")
def test_min_hold_outlasts_a_crash(anywhere):
    holder = anywhere.hold("x", "-e", "6", "--min-hold", "1h")
    crash(holder, got(holder)[2])
    assert held_for(anywhere) >= 3599


def test_min_hold_outlasts_a_signal_max_hold_and_a_missing_program(local):
    holder = local.hold("x", "--min-hold", "1h")
    holder.signal(signal.SIGTERM)
    assert holder.wait() == 128 + signal.SIGTERM
    local.run("lock", "y", "--min-hold", "1h", "--max-hold", "1", "--", "sleep", "170", code=124)
    local.run("lock", "z", "--min-hold", "1h", "--", "./missing", code=127)
    assert [lock["activity"] for lock in local.json("list")["locks"]] == ["idle"] * 3


@on("sqlite", "postgres", "github")
def test_min_hold_ends_on_time_however_long_the_lease(anywhere):
    first = anywhere.json("lock", "other")["lock"]["createdAt"]
    anywhere.run("lock", "x", "-e", "1h", "--min-hold", "3", "--", "true")
    taken = anywhere.json("lock", "x", "-w", "40", "-i", "1")["lock"]["createdAt"]
    assert instant(taken) - instant(first) >= 3


def test_a_program_that_outlasts_min_hold_releases_as_usual(local):
    local.run("lock", "x", "--min-hold", "1", "--", "sleep", "1.2")
    assert history(local)[0]["ending"] == "released"


@on_each_database
def test_min_hold_with_no_program_is_a_lease_that_a_break_ends_at_once(anywhere):
    anywhere.run("lock", "x", "--min-hold", "1h")
    assert held_for(anywhere) == pytest.approx(3600, abs=0.01)
    anywhere.run("break", "x", "-r", "run it again", "-w", "0")
    holder = anywhere.hold("x", "--min-hold", "1h")
    anywhere.run("break", "x", "-r", "and again", "-w", "40")
    assert holder.wait() == 4
    anywhere.run("try-lock", "x")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--max-hold 1h", "--expiration"),
        ("--max-hold 0 -- true", "leave it out"),
        ("--min-hold 0 -- true", "leave it out"),
        ("--min-hold hourly -- true", "units"),
        ("--min-hold 1h --inherit -- true", "do not go together"),
        ("--min-hold 1h --reentrant -o me", "do not go together"),
    ],
)
def test_slips_are_refused(local, words, advice):
    assert advice in local.run("lock", "x", *words.split(), code=2).stderr
