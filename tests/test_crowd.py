"""A long queue costs each waiter no more than a short one, and costs holders nothing."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mutex
from support.crowd import QUEUE, clear_line, stand_in_line
from support.postgres import session, sql
from support.processes import until
from support.team import TOKEN, TeamServer
from support.wire import sessions, waiting_request


@pytest.fixture
def busy(cli, database):
    """The command on PostgreSQL, where `deploy` is held."""
    cli.use(database).run("lock", "deploy", "-e", "1h")
    return cli


def lapses(database):
    return sql(database, f"SELECT min(lapses_at) FROM {QUEUE} WHERE channel <> 'nobody'")[0][0]


@pytest.mark.parametrize("queued", ["sqlite", "postgres"], indirect=True)
def test_no_reply_to_a_waiter_or_a_holder_grows_with_the_queue(queued):
    server = TeamServer(queued)
    queued.run("lock", "deploy", "-e", "1h")
    for number in range(100):
        server.call("queue", request=waiting_request(f"waiter-{number}"))
    last = waiting_request("last")
    pins = server.call("look", ids=["deploy"], detailed=False)[0][2]
    for operation, arguments in {
        "take": {"plan": [last, ["deploy"], [], [], 0, True]},
        "queue": {"request": last},
        "leave": {"request": last},
        "look": {"ids": ["deploy"], "detailed": False},
        "extend": {"locks": pins, "lease": 60, "renewing": None},
        "drop": {"locks": pins, "ending": "released"},
    }.items():
        assert len(json.dumps(server.call(operation, **arguments))) < 1500, operation


def test_a_direct_waiter_far_back_holds_no_connection_and_keeps_its_place(busy, database):
    stand_in_line(database, "deploy", 60)
    waiter = busy.queue("deploy", "-w", "forever", "-i", "2")
    for _ in range(2):
        until(lambda: sessions(database) == 0)
        before = lapses(database)
        until(lambda before=before: lapses(database) > before)
    assert "place 61" in waiter.stderr
    clear_line(database)
    busy.run("unlock", "deploy")
    assert waiter.finish() == 0


def test_more_direct_waiters_than_connections_leave_room_for_the_unlock(cli, postgres):
    sql(postgres.url(), "CREATE ROLE crowd LOGIN PASSWORD 'crowd' CONNECTION LIMIT 48")
    sql(postgres.url(), "CREATE DATABASE crowd OWNER crowd")
    url = postgres.url("", "crowd", "crowd").replace("/postgres", "/crowd")
    cli.use(url).run("lock", "deploy", "-e", "1h")

    def wait():
        with mutex.lock("deploy", max_wait=120) as held:
            return held.token

    with cli.in_this_process(), ThreadPoolExecutor(55) as pool, mutex.Client() as client:
        turns = []
        for _ in range(55):
            turns.append(pool.submit(wait))
            until(lambda: len(client.status("deploy").waiters) == len(turns))
        cli.run("unlock", "deploy")
        tokens = [turn.result() for turn in turns]
    assert tokens == sorted(tokens)


def test_far_waiters_of_a_server_keep_their_places_and_are_served_in_order(busy, database):
    server = TeamServer(busy)
    stand_in_line(database, "deploy", 2000)
    with mutex.Client(server.url()) as client, ThreadPoolExecutor(8) as pool:

        def wait():
            with client.lock("deploy", max_wait=120, poll_interval=1) as held:
                return held.token

        turns = []
        for _ in range(8):
            turns.append(pool.submit(wait))
            until(lambda: sql(database, f"SELECT count(*) FROM {QUEUE}") == [[2000 + len(turns)]])
        before = lapses(database)
        until(lambda: (lapses(database) - before).total_seconds() > 5)
        assert 'operation="pause_far"' in server.get("/metrics", TOKEN)[1]
        clear_line(database)
        client.unlock("deploy")
        tokens = [turn.result() for turn in turns]
    assert tokens == sorted(tokens)


def test_a_far_waiter_that_is_killed_leaves_and_one_that_freezes_is_not_kept_alive(busy, database):
    client = TeamServer(busy).client()
    stand_in_line(database, "deploy", 60)
    killed, frozen = (client.queue("deploy", "-w", "forever", "-o", name) for name in "kf")
    first = lapses(database)
    until(lambda: lapses(database) > first)
    frozen.signal(signal.SIGSTOP)
    killed.signal(signal.SIGKILL)
    live = f"SELECT owner FROM {QUEUE} WHERE owner <> '' AND lapses_at > timezone('UTC', now())"
    until(lambda: sql(database, live) == [])
    frozen.signal(signal.SIGCONT)
    until(lambda: sql(database, live) == [["f"]])


def test_a_renewal_and_a_release_do_not_wait_behind_waiters(busy, database):
    server, over = TeamServer(busy), threading.Event()
    stuck = waiting_request("stuck")
    server.call("queue", request=stuck)
    busy.run("lock", "unrelated", "-e", "1h")
    pins = server.call("look", ids=["unrelated"], detailed=False)[0][2]

    def heartbeat():
        while not over.is_set():
            server.ask(3, "queue", {"arguments": {"request": stuck}, "format": 2})

    with ThreadPoolExecutor(30) as pool, contextlib.ExitStack() as stack:
        blocker = stack.enter_context(session(database))
        stack.callback(over.set)
        blocker.run(f"BEGIN; SELECT FROM {QUEUE} FOR UPDATE")
        for _ in range(30):
            pool.submit(heartbeat)
        until(lambda: sessions(database, "wait_event_type = 'Lock'") >= 6)
        for _ in range(10):
            assert server.call("extend", locks=pins, lease=60, renewing=None)[1]
            assert sessions(database, "wait_event_type = 'Lock'") <= 6
        assert server.call("drop", locks=pins, ending="released")[1]
        assert sessions(database) <= 10


def test_past_its_limit_a_server_refuses_new_waiters_and_serves_everyone_else(busy, database):
    usual, busy.command = (
        busy.command,
        ["sh", "-c", 'ulimit -n 100; exec "$@"', "sh", *busy.command],
    )
    server = TeamServer(busy)
    busy.command = usual

    def sleep(number):
        return server.ask(
            3, "pause", {"arguments": {"request": waiting_request(str(number)), "seconds": 0.001}}
        )

    def fill():
        assert all(sleep(number)["ok"] for number in range(80))

    fill()
    assert "80 waiters" in sleep("newcomer")["error"]
    with mutex.Client(server.url()) as client:
        with pytest.raises(mutex.MutexError, match="limit"):
            client.lock("deploy", max_wait=5).acquire()
        fill()
        assert client.status("deploy").waiters == ()
        client.lock("free").acquire().release()
        server.call("leave", request=waiting_request("0"))
    assert sleep("newcomer")["ok"]


def test_a_crowd_whose_places_lapsed_in_a_stall_is_not_all_sent_to_look(busy, database):
    server = TeamServer(busy)
    stand_in_line(database, "deploy", 80)
    sql(database, f"UPDATE {QUEUE} SET lapses_at = since")
    with contextlib.ExitStack() as stack:
        for (attempt,) in sql(database, f"SELECT attempt FROM {QUEUE} ORDER BY arrival"):
            arguments = {"request": waiting_request(attempt), "seconds": 3}
            last = stack.enter_context(server.connect())
            last.sendall(server.line(3, "pause_far", {"arguments": arguments, "format": 2}))
        assert json.loads(last.recv(1000))["result"] is True
