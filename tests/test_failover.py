"""PostgreSQL with a real streaming standby, which takes over."""

import shlex

import pytest

from support.cli import got
from support.postgres import Pgbouncer, sql
from support.processes import alive, free_port, until
from support.proxy import Proxy
from support.replication import Pair


@pytest.fixture(scope="module")
def shared_pair():
    with Pair() as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    """A synchronous pair with an empty database. Ask for it before `cli`, which then ends first."""
    yield shared_pair
    shared_pair.set_synchronous(False)
    shared_pair.on_primary("ALTER ROLE admin RESET ALL")
    shared_pair.on_primary("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    shared_pair.rebuild_standby()


def on_primary_alone(pair, cli, route="direct"):
    """Has the command name only the primary, with the tables made on both nodes."""
    cli.use(pair.primary.url("")).run("lock", "first", "--", "true")
    if route == "server":
        cli.serve()


def pause_replay(pair):
    pair.catch_up()
    sql(pair.standby.url(""), "SELECT pg_wal_replay_pause()")
    until(
        lambda: sql(pair.standby.url(""), "SELECT pg_get_wal_replay_pause_state() = 'paused'")[0][0]
    )


def next_waiting_commit(pair, taker):
    """The backend whose commit waits for the standby, while the taker's program has not begun."""

    def waiting():
        assert not taker.stdout, "a program started on a commit that the standby lacks"
        assert taker.process.poll() is None, taker.stderr
        return pair.waiting_commits()

    return until(waiting).pop()


@pytest.mark.parametrize("setting", ["local", "off"])
def test_no_program_starts_on_a_commit_that_the_standby_lacks(pair, cli, setting):
    pair.on_primary(f"ALTER ROLE admin SET synchronous_commit = {setting}")
    on_primary_alone(pair, cli)
    pair.stop_standby()
    first = cli.contend("x")
    next_waiting_commit(pair, first)
    pair.fail_over()
    cli.use(pair.primary.url("")).run("try-lock", "x")
    assert not first.stdout


@pytest.mark.parametrize(
    ("ending", "messages", "route"),
    [
        ("pg_cancel_backend", "notice", "direct"),
        ("pg_cancel_backend", "error", "direct"),  # which hides the warning
        ("pg_cancel_backend", "notice", "server"),
        ("pg_terminate_backend", "notice", "direct"),
    ],
)
def test_a_wait_for_the_standby_that_is_cut_short_grants_nothing(
    pair, cli, ending, messages, route
):
    pair.on_primary(f"ALTER ROLE admin SET client_min_messages = {messages}")
    on_primary_alone(pair, cli, route)
    pair.stop_standby()
    taker = cli.contend("x")
    for _ in range(3):  # the retries find the lock theirs, and must not settle for that
        backend = next_waiting_commit(pair, taker)
        query = f"SELECT query_start FROM pg_stat_activity WHERE pid = {backend}"
        began = pair.on_primary(query)
        pair.on_primary(f"SELECT {ending}({backend})")
        until(lambda: backend not in pair.waiting_commits() or pair.on_primary(query) != began)  # noqa: B023
    next_waiting_commit(pair, taker)
    pair.start_standby()
    token = got(taker)[1]
    pair.promote()
    held = cli.use(pair.primary.url("")).json(
        "status", "x", *["-p", "direct"] * (route == "server")
    )
    assert held["lock"]["token"] == token


def test_a_renewal_that_the_standby_lacks_does_not_count(pair, cli):
    on_primary_alone(pair, cli)
    holder = cli.hold("x", "-e", "6")
    pair.stop_standby()

    def stopped():
        pair.on_primary("""SELECT pg_sleep(0.2); SELECT pg_cancel_backend(pid)
            FROM pg_stat_activity WHERE wait_event = 'SyncRep'""")
        return not alive(got(holder)[2])

    until(stopped, 20)
    pair.set_synchronous(False)
    assert holder.wait() == 4


@pytest.mark.parametrize("ids", [["x"], ["--any", "taken", "x"]], ids=["one", "pool"])
def test_a_try_lock_that_may_still_land_says_how_to_free_it(pair, cli, ids):
    on_primary_alone(pair, cli)
    cli.run("lock", "taken", "-e", "1h")
    pair.stop_standby()
    message = cli.run("try-lock", *ids, "-e", "never", "-q", code=1).stderr
    assert "mutex unlock " in message
    pair.start_standby()
    until(lambda: not pair.waiting_commits())
    cli.run("status", "x")
    cli.run(*shlex.split(message[message.rindex("mutex unlock ") :])[1:])
    assert [lock["id"] for lock in cli.json("list")["locks"]] == ["taken"]


def test_of_several_hosts_the_primary_is_used(pair, cli):
    order = [pair.standby, pair.primary]
    cli.use(pair.primary.url("")).run("list")
    pause_replay(pair)
    cli.run("lock", "x", "-e", "1h")
    ports = f"{free_port()},{pair.standby.port},{pair.primary.port}"
    hosts, nowhere = "127.0.0.1,localhost,127.0.0.1", pair.url().split("@")[0] + "@/postgres"
    for url, env in [
        (pair.url("", order), {}),
        (pair.url(None, order), {}),
        (pair.url("target_session_attrs=read-write", order), {}),
        (pair.url("target_session_attrs=any", order), {"PGTARGETSESSIONATTRS": "primary"}),
        (pair.url("load_balance_hosts=random", order), {}),
        (f"{nowhere}?host={hosts}&port={ports}", {}),
        (nowhere, {"PGHOST": hosts, "PGPORT": ports}),
    ]:
        assert cli.use(url).json("status", "x", env=env)["held"], url
    for wish in ("standby", "read-only", "prefer-standby"):
        done = cli.use(pair.url(f"target_session_attrs={wish}", order)).run(
            "status", "x", code=None
        )
        assert done.returncode in (0, 3) and "target_session_attrs" in done.stderr


@pytest.mark.parametrize("route", ["direct", "server"])
def test_holders_and_waiters_follow_the_primary(pair, cli, route):
    cli.use(pair.url(None, [pair.primary, pair.standby]))
    if route == "server":
        cli.serve()
    holder = cli.hold("x", "-e", "10m")
    waiters = [cli.queue("x") for _ in range(2)]
    pair.fail_over()
    cli.run("try-lock", "x", code=4)
    assert (holder.finish(), "lost" in holder.stderr) == (0, False)
    tokens = [got(holder)[1], *((got(each)[1], each.finish())[0] for each in waiters)]
    assert tokens == sorted(set(tokens))
    assert pair.on_primary("SELECT count(*) FROM releasetools_mutex") == [[0]]


def test_a_holder_renews_on_the_new_primary_while_the_old_one_is_silent(pair, cli):
    with Proxy(pair.primary.port) as old_primary:
        holder = cli.use(pair.url("", [old_primary, pair.standby])).hold("x", "-e", "24")
        old_primary.silence()
        pair.promote()
        pair.set_synchronous(False)
        expiry = "SELECT expires_at FROM releasetools_mutex"
        before = pair.on_primary(expiry)
        until(lambda: pair.on_primary(f"SELECT pg_sleep(0.3); {expiry}")[1:] != before, 24)
        assert (holder.finish(), "lost" in holder.stderr) == (0, False)
    assert pair.on_primary(expiry) == []


def test_a_standby_never_answers_for_the_primary(pair, cli):
    on_primary_alone(pair, cli)
    pause_replay(pair)
    cli.run("lock", "x", "-e", "1h")
    cli.use(pair.standby.url(""))
    commands = ["status x", "unlock x -w 0", "renew x", "wait x -w 0", "list", "history", "prune"]
    for running in [cli.start(*words.split()) for words in [*commands, "doctor"]]:
        assert (running.wait(), "primary" in running.stdout + running.stderr) == (1, True)


@pytest.mark.parametrize("pooler", [False, True], ids=["direct", "pgbouncer"])
def test_a_server_that_is_left_on_a_demoted_node_does_not_answer(pair, cli, pooler):
    """A pooler keeps its clients' connections, so no check at the login would see the change."""
    old = pair.primary.url("")
    with Pgbouncer(old) as pgbouncer:
        cli.use(pgbouncer.pooled(old) if pooler else old).serve()
        cli.run("lock", "first", "--", "true")
        pair.fail_over()
        pause_replay(pair)
        cli.use(pair.primary.url("")).run("lock", "x", "-e", "1h", "-p", "direct")
        commands = [cli.start("status", "x"), cli.start("unlock", "x", "-w", "0")]
        assert [running.wait() for running in commands] == [1, 1]
        assert not cli.json("server", "status", code=None)["pool"]["healthy"]


def test_doctor_warns_when_every_standby_is_asynchronous(pair, cli):
    def warned():
        done = cli.run("doctor")
        return "asynchronous" in done.stdout + done.stderr

    cli.use(pair.url())
    assert not warned()
    pair.set_synchronous(False)
    assert warned()
    # This role sees that there is a standby, but none of its details.
    pair.on_primary("CREATE ROLE plain; GRANT ALL ON SCHEMA public TO plain")
    pair.on_primary("ALTER ROLE admin SET role = plain")
    assert warned()
    pair.on_primary("SET role = admin; ALTER ROLE admin RESET ALL")
    pair.stop_standby()
    assert not warned()


def test_a_lock_that_an_asynchronous_standby_never_had_was_not_unlocked_by_hand(pair, cli):
    pair.set_synchronous(False)
    cli.use(pair.url()).run("list")
    pair.stop_standby()
    holder = cli.hold("x", "-e", "30")
    pair.promote()
    pair.set_synchronous(False)
    assert holder.wait() == 4
    assert "lost the lock 'x'" in holder.stderr
    assert "by hand" not in holder.stderr
