"""The command line, on each store, and the server."""

import pytest

from support.processes import accepts, free_port
from wine.rig import dos, each_store


@each_store
def test_a_lock_from_start_to_end(windows):
    lock_id = "prod/été 日本"
    lock = windows.json("lock", lock_id, "-o", "jo", "-r", "deploy")["lock"]
    assert (lock["id"], lock["owner"], lock["reason"]) == (lock_id, "jo", "deploy")
    assert lock["host"] and lock["user"]
    assert "held by" in windows.run("try-lock", lock_id, code=4).stderr
    assert windows.json("renew", lock_id, "-o", "jo", "-e", "1h")["extended"]
    assert "deploy" in windows.run("list").stdout
    windows.run("unlock", lock_id, "-o", "jo")
    assert [entry["token"] for entry in windows.json("history")["entries"]] == [lock["token"]]
    assert windows.json("doctor")["ok"]


@pytest.mark.parametrize("windows", ["sqlite", "postgres"], indirect=True)
def test_waiters_are_served_in_order(windows, workers):
    windows.run("lock", "x", "-e", "1h")
    names = ["first", "second", "third"]
    waiters = [windows.start("lock", "x", *workers.program(it)).said("Waiting for") for it in names]
    windows.run("unlock", "x")
    for name, waiter in zip(names, waiters):
        worker = workers.next()
        assert worker.name == name
        worker.finish()
        assert waiter.wait() == 0


def test_readers_and_a_freeze(windows, workers):
    readers = [windows.start("lock", "x", "--shared", *workers.program()) for _ in range(2)]
    programs = [workers.next(), workers.next()]
    windows.run("try-lock", "x", code=4)
    windows.run("freeze", "*", "-r", "release week")
    for program in programs:
        program.finish()
    assert [reader.wait() for reader in readers] == [0, 0]
    assert "release week" in windows.run("try-lock", "x", code=4).stderr
    windows.run("thaw", "*")
    windows.run("try-lock", "x")


@pytest.mark.parametrize("windows", ["postgres"], indirect=True)
def test_windows_and_linux_exclude_each_other(windows, workers, cli, database):
    linux = cli.use(database).hold("x")
    holder = windows.start("lock", "x", *workers.program()).said("Waiting for")
    linux.finish()
    program = workers.next()
    cli.run("try-lock", "x", code=4)
    program.finish()
    assert holder.wait() == 0
    cli.run("try-lock", "x")


def test_each_spelling_of_a_path_is_one_store(windows):
    windows.run("lock", "x", "--local")
    path = windows.home / ".local/state/releasetools-mutex/locks.db"
    for spelling in (f"Z:{path}", dos(path), dos(path).upper()):
        windows.use(f"sqlite:///{spelling}").run("try-lock", "x", code=4)


def test_a_path_with_no_drive_is_refused(windows):
    """It would name another file on each drive."""
    path = windows.folder / "locks.db"
    assert "sqlite:///C:/" in windows.use(f"sqlite://{path}").run("lock", "x", code=3).stderr
    assert not path.exists()


def test_a_server_with_a_token_serves_linux_and_stops_at_ctrl_c(windows, cli):
    address = f"127.0.0.1:{free_port()}"
    windows.env["MUTEX_SERVER_TOKEN"] = token = "a-token-that-is-long-enough"
    server = windows.on_console("server", "run", "--listen", address).said("Serving")
    holder = cli.use(f"mutex://:{token}@{address}?sslmode=disable").hold("x")
    waiter = cli.queue("x")
    assert (holder.finish(), waiter.finish()) == (0, 0)
    server.press_ctrl_c()
    assert server.status() == 0


@pytest.mark.parametrize("windows", ["postgres"], indirect=True)
def test_a_server_in_the_background(windows):
    port = free_port()
    windows.write_server_profile(f"localhost:{port}")
    try:
        windows.run_leaving_a_process("server", "start")
        assert windows.json("server", "status")["pool"]["healthy"]
        windows.run("lock", "x", "-e", "1h")
        windows.run("try-lock", "x", "-p", "direct", code=4)
    finally:
        windows.run("server", "stop")
    assert not accepts(port)
