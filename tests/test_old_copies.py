"""Release 1.0.0 and today's file share a store, as clients and as servers."""

import subprocess

import pytest

from support.cli import ROOT, got
from support.old import both_copies, old_copy, old_script, released_file
from support.processes import until

ROUTES = ["direct", "old_client_new_server", "new_client_old_server"]

on_each_store = pytest.mark.parametrize("anywhere", ["sqlite", "postgres", "github"], indirect=True)
on_each_queue = pytest.mark.parametrize("queued", ["sqlite", "postgres"], indirect=True)
by_each_route = pytest.mark.parametrize("route", ROUTES)


def in_both_directions(old, new):
    """Each direction has an id of its own, which a failure shows."""
    return [("old-then-new", old, new), ("new-then-old", new, old)]


def agree(one, other):
    """Whether two JSON objects differ only by keys that one of them lacks."""
    fewer, more = sorted([one, other], key=len)
    return fewer.items() <= more.items()


def test_the_old_copy_is_the_released_file(cli):
    assert old_copy(cli).run("version").stdout == "1.0.0\n"
    traced = old_copy(cli).run("version", env={"PYTHONVERBOSE": "1"}).stderr
    assert str(old_script()) in traced and str(ROOT / "mutex.py") not in traced


def test_a_checkout_without_the_history_is_told_to_fetch_it(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        released_file("mutex.py", tmp_path)


@by_each_route
@on_each_store
def test_one_holds_and_the_other_waits(anywhere, route):
    old, new = both_copies(anywhere, route)
    holder = old.hold("x", "-o", "first", "-r", "migrating")
    for name, copy in [("second", new), ("third", old)]:
        copy.run("try-lock", "x", code=4)
        waiter = copy.queue("x", "-o", name, "-r", "migrating", "-i", "0")
        waiter.said("held by 'first'" if name == "second" else "held by 'second'")
        assert "migrating" in waiter.stderr and not waiter.stdout
        assert holder.finish() == 0
        assert got(waiter)[1] > got(holder)[1]
        holder = waiter
    assert holder.finish() == 0
    assert old.json("list")["count"] == new.json("list")["count"] == 0


@by_each_route
@on_each_store
def test_each_reads_renews_and_unlocks_what_the_other_took(anywhere, route):
    run = {"BUILD_URL": "https://ci.example/1"}
    for name, taker, other in in_both_directions(*both_copies(anywhere, route)):
        record = taker.json("lock", name, "-o", "al", "-r", "why ☃", "-e", "10m", env=run)["lock"]
        (listed,) = other.json("list")["locks"]
        for key in ("id", "owner", "reason", "createdAt", "expiresAt", "token", "host", "url"):
            assert listed[key] == record[key] is not None
        other.run("unlock", name, "-o", "bo", code=5)
        renewed = other.json("renew", name, "-o", "al", "--token", record["token"])["lock"]
        assert renewed["expiresAt"] > record["expiresAt"]
        shown = taker.json("status", name)["lock"]
        assert (shown["createdAt"], shown["expiresAt"]) == (
            record["createdAt"],
            renewed["expiresAt"],
        )
        other.run("unlock", name, "-o", "al", "--token", record["token"])
        taker.run("status", name, code=4)


@on_each_store
def test_each_takes_over_the_others_expired_lock_and_no_other(anywhere):
    directions = in_both_directions(old_copy(anywhere), anywhere)
    lapsing = [
        first.json("lock", name, "-e", "2", "-w", "60")["lock"] for name, first, _ in directions
    ]
    for (name, first, second), lapsed in zip(directions, lapsing):
        taken = second.json("lock", name, "-e", "never", "-w", "60", "-i", "0")["lock"]
        assert taken["createdAt"] >= lapsed["expiresAt"] and taken["token"] > lapsed["token"]
        assert first.json("try-lock", name, code=4)["holder"]["expiresAt"] is None


@on_each_store
def test_each_sees_the_other_renew_under_a_program(anywhere):
    directions = in_both_directions(old_copy(anywhere), anywhere)
    holders = [first.hold(name, "-e", "9") for name, first, _ in directions]
    watchers = [
        (name, second, second.json("status", name)["lock"]) for name, _, second in directions
    ]
    for name, second, before in watchers:
        second.run("wait", name, "-w", "3", code=4)
        until(lambda: second.json("status", name)["lock"]["expiresAt"] > before["expiresAt"])  # noqa: B023
    assert [holder.finish() for holder in holders] == [0, 0]


@on_each_store
def test_a_lock_that_the_other_re_entered_outlasts_its_first_run(anywhere):
    for name, first, second in in_both_directions(old_copy(anywhere), anywhere):
        holder = first.hold(name, "-o", "al")
        token = second.json("lock", name, "-o", "al", "--reentrant")["lock"]["token"]
        assert token == got(holder)[1]
        assert holder.finish() == 0
        assert second.json("status", name)["lock"]["token"] == token


@on_each_store
def test_several_ids_are_shared_out_between_the_two(anywhere):
    for name, first, second in in_both_directions(old_copy(anywhere), anywhere):
        a, b, c = (f"{name}-{part}" for part in "abc")
        first.run("lock", "--all", a, b)
        second.run("try-lock", "--all", b, c, code=4)
        assert second.json("try-lock", "--any", a, b, c)["id"] == c
        first.run("try-lock", "--any", a, b, c, code=4)


@on_each_store
def test_racers_of_both_kinds_on_an_empty_store_never_overlap(anywhere):
    turn = "mkdir inside && echo $MUTEX_FENCING_TOKEN >> tokens && sleep 0.05 && rmdir inside"
    copies = [old_copy(anywhere), anywhere] * 3
    racers = [copy.start("lock", "x", "-i", "1", "--", "sh", "-c", turn) for copy in copies]
    assert [racer.wait() for racer in racers] == [0] * 6
    tokens = [int(line) for line in (anywhere.folder / "tokens").read_text().split()]
    assert tokens == sorted(set(tokens)) and len(tokens) == 6


@on_each_queue
def test_both_kinds_stand_in_one_queue_and_write_one_history(queued):
    old = old_copy(queued)
    old.run("lock", "x", "-o", "first")
    copies = {"a": queued, "b": old, "c": queued, "d": old}
    waiters = [copy.queue("x", "-o", name) for name, copy in copies.items()]
    for copy in (old, queued):
        assert [each["owner"] for each in copy.json("status", "x")["waiters"]] == [*copies]
    queued.run("unlock", "x", "-o", "first")
    for waiter in waiters:
        got(waiter)
        assert waiter.finish() == 0

    then, now = (copy.json("history", "x")["entries"] for copy in (old, queued))
    assert [(entry["owner"], entry["ending"]) for entry in then] == [
        *((name, "released") for name in "dcba"),
        ("first", "unlocked"),
    ]
    assert len(now) == len(then) and all(map(agree, then, now))


@pytest.mark.parametrize("route", ROUTES[:2])
@on_each_queue
def test_a_release_wakes_an_old_waiter(queued, route):
    """This waiter never looks by itself after its first few tries, so only a wake-up can do it."""
    old, new = both_copies(queued, route)
    holder = new.hold("x")
    sleepy = f"import sys; sys.path.insert(0, {str(old_script().parent)!r}); import mutex"
    sleepy += "; looks = [0.1] * 2; mutex._WAITER_LIFE = 999"
    sleepy += "; mutex._next_look = lambda *_: looks.pop() if looks else print('asleep') or 999"
    old.command = [old.command[0], "-uc", f"{sleepy}; mutex.main()"]
    waiter = old.contend("x", "-w", "999", "-i", "999").said("asleep")
    holder.finish()
    assert got(waiter)[0] == "x"


def test_each_manages_the_others_server(local):
    for _, server, client in in_both_directions(old_copy(local), local):
        running = server.serve()
        assert client.json("server", "status")["pid"] == running.pid
        client.run("server", "stop")
        assert running.wait() == 0
