"""A mutex that is started under another knows what the outer one holds."""

import mutex
from support.cli import got
from support.oncall import (
    SLOW_TO_STOP,
    history,
    in_shell,
    on,
    on_each_database,
    on_each_queue,
    on_each_store,
    status,
    successor,
    waiting,
)


def under(cli, *args):
    """Holds a lock. Returns its holder, and the variables that a program under it has."""
    show = 'printf "%s" "$MUTEX_HELD" > "held-$$"; echo "got x token 0 pid $$ ."; exec cat'
    holder = cli.start("lock", *args, "--", "sh", "-c", show)
    return holder, {"MUTEX_HELD": (cli.folder / f"held-{got(holder)[2]}").read_text()}


@on_each_store
def test_inherit_runs_straight_through_and_leaves_the_release_to_the_outer_one(anywhere):
    outer, env = under(anywhere, "x", "-o", "outer")
    waiter = anywhere.queue("x", "-i", "1")
    inner = anywhere.hold("x", "--inherit", "-o", "inner", env=env)
    assert got(inner)[:2] == ("x", 1) and "Waiting" not in inner.stderr
    assert inner.finish() == 0
    assert (status(anywhere)["lock"]["owner"], waiter.stdout) == ("outer", "")
    assert outer.finish() == 0
    assert got(waiter)[1] == 2


@on("sqlite", "postgres", "github")
def test_inherit_acquires_as_usual_once_the_outer_one_has_let_go(anywhere):
    outer, env = under(anywhere, "x")
    outer.finish()
    anywhere.run("lock", "x", "-e", "1h")
    anywhere.run("try-lock", "x", "--inherit", "--", "true", env=env, code=4)
    anywhere.run("unlock", "x")
    inner = anywhere.hold("x", "--inherit", env=env)
    assert (got(inner)[1], inner.finish()) == (3, 0)
    anywhere.run("status", "x", code=4)


def test_a_stranger_inherits_nothing(local):
    local.hold("x", "-o", "same")
    for env in ({}, {"MUTEX_HELD": "x"}, {"MUTEX_HELD": "1 78\n\xff"}):
        local.run("try-lock", "x", "-o", "same", "--inherit", "--", "true", env=env, code=4)
    assert "needs a program" in local.run("lock", "x", "--inherit", code=2).stderr


def test_it_reaches_through_several_levels_and_passes_the_status_on(local):
    inherit = [*local.command, "try-lock", "x", "--inherit", "--"]
    other = [*local.command, "lock", "y", "--"]
    local.run("lock", "x", "--", *other, *inherit, *inherit, "sh", "-c", "exit 7", code=7)
    assert [(it["id"], it["ending"]) for it in history(local)] == [(it, "released") for it in "xy"]


@on_each_database
def test_inherit_with_all_takes_and_releases_only_what_the_outer_one_lacks(anywhere):
    _, env = under(anywhere, "a")
    inner = anywhere.hold("--all", "a", "b", "--inherit", env=env)
    assert got(inner)[0] == "a\nb"
    anywhere.run("try-lock", "b", code=4)
    inner.finish()
    assert [lock["id"] for lock in anywhere.json("list")["locks"]] == ["a"]


def test_inherit_keeps_the_outer_ones_slot(local):
    local.run("lock", "x#1", "-e", "1h")
    _, env = under(local, "x", "--slots", "2")
    local.run("unlock", "x#1")
    assert got(local.hold("x", "--slots", "2", "--inherit", env=env))[0] == "x#2"


@on("sqlite", "github")
def test_without_inherit_it_says_at_once_that_it_waits_for_its_parent(anywhere):
    _, env = under(anywhere, "x")
    assert "--inherit" in anywhere.queue("x", "-w", "forever", env=env).said("own parent").stderr
    assert "own parent" in anywhere.run("wait", "x", "-w", "0", env=env, code=4).stderr
    assert "parent" not in anywhere.run("try-lock", "x", code=4).stderr


@on_each_queue
def test_the_holder_of_a_gets_a_free_b_though_all_a_b_waits(anywhere):
    outer, env = under(anywhere, "a")
    both = anywhere.queue("--all", "a", "b", "-o", "both")
    anywhere.run("try-lock", "b", code=4)
    anywhere.run("try-lock", "b", "--", "true", env=env)

    anywhere.run("lock", "b", "-e", "1h", env=env)
    inner = anywhere.queue("b", env=env)
    anywhere.run("unlock", "b")
    assert (got(inner)[0], inner.finish(), waiting(anywhere, "b")) == ("b", 0, ["both"])
    outer.finish()
    assert got(both)[0] == "a\nb"


def test_nesting_passes_no_waiter_that_does_not_wait_for_the_parent(local):
    _, env = under(local, "a")
    local.run("lock", "c", "-e", "1h")
    local.queue("--all", "b", "c")
    local.run("try-lock", "b", env=env, code=4)


@on_each_database
def test_a_reader_lends_its_lock_to_readers_only(anywhere):
    _, env = under(anywhere, "x", "--shared")
    refused = anywhere.run("try-lock", "x", "--inherit", "--", "true", env=env, code=4)
    assert "own parent" in refused.stderr
    anywhere.queue("x")  # a writer, which waits for the outer reader
    anywhere.run("try-lock", "x", "--shared", "--inherit", "--", "true", env=env)
    anywhere.run("try-lock", "x", "--shared", "--", "true", env=env)
    assert [holder["token"] for holder in status(anywhere)["holders"]] == [1]


@on_each_database
def test_a_break_stops_the_inner_program_too_before_the_lock_passes_on(anywhere):
    inner = [*anywhere.command, "lock", "x", "--inherit", "--", "sh", "-c", SLOW_TO_STOP]
    outer = anywhere.start("lock", "x", "-e", "1h", "--", *inner)
    waiter = successor(anywhere, [got(outer)[2]], "x")
    anywhere.run("break", "x", "-r", "hung")
    assert (outer.wait(), waiter.wait(), waiter.stdout) == (4, 0, "alone\n")


def test_an_inner_mutex_that_has_to_be_killed_delays_a_break_by_a_lease_at_most(local):
    """It may die before it has said that its program is over, and then only the lease tells."""
    stubborn = 'trap "" TERM; echo "got x token 1 pid $$ ."; sleep 170'
    inner = [*local.command, "lock", "x", "--inherit", "--", "sh", "-c", stubborn]
    outer = local.start("lock", "x", "-e", "12", "--", *inner)
    waiter = successor(local, [got(outer)[2]], "x", "-w", "forever")
    local.run("break", "x", "-r", "hung", "-w", "30")
    assert (outer.wait(), waiter.wait(), waiter.stdout) == (4, 0, "alone\n")


@on("sqlite", "postgres", "github")
def test_an_inner_program_that_outlives_the_outer_one_never_runs_beside_the_next(anywhere):
    script = f'{in_shell(anywhere)} lock x --inherit -- sh -c "$0" & exec cat'
    outer = anywhere.start("lock", "x", "--", "sh", "-c", script, SLOW_TO_STOP)
    waiter = successor(anywhere, [got(outer)[2]], "x")
    assert outer.finish() == 0 and "Released" not in outer.stderr
    assert (waiter.wait(), waiter.stdout) == (0, "alone\n")


def test_python_blocks_nest_too(local):
    with local.in_this_process(), mutex.lock("x") as outer:
        with mutex.lock("x", inherit=True, max_wait=0) as inner:
            assert inner.token == outer.token
        local.run("try-lock", "x", "--inherit", "--", "true", env=outer.env)
        local.run("status", "x", "--token", outer.token)
    local.run("status", "x", code=4)
