"""The tables, and sharing one of them with releasetools/mutex."""

import uuid
from datetime import datetime
from urllib.parse import urlsplit

import pytest

import mutex
from support.cli import got
from support.postgres import PASSWORD, fresh_database, refuse_releases, sql
from support.processes import until
from support.proxy import Proxy

UTC_NOW = "(clock_timestamp() AT TIME ZONE 'UTC')"
BEFORE_OWNERS = """CREATE TABLE releasetools_mutex (
    id VARCHAR(255) PRIMARY KEY, reason TEXT,
    created_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC'), expires_at TIMESTAMP)"""


@pytest.fixture
def db(database, cli):
    cli.use(database)
    return lambda statement: sql(database, statement)


def peer_takes(db, lock_id, expires=f"{UTC_NOW} + interval '1 hour'"):
    """What the other tool does: an upsert under the advisory lock, knowing only the one table."""
    return db(f"""SELECT FROM pg_advisory_xact_lock(hashtext('{lock_id}'));
        INSERT INTO releasetools_mutex AS l (id, owner, expires_at)
        VALUES ('{lock_id}', 'peer', {expires}) ON CONFLICT (id) DO UPDATE
        SET owner = 'peer', created_at = excluded.created_at, expires_at = excluded.expires_at
        WHERE l.expires_at < {UTC_NOW} RETURNING id""")[1:]


def test_a_dozen_first_users_create_the_tables_once(cli, db):
    starters = [cli.start("try-lock", "x") for _ in range(12)]
    assert sorted(starter.wait() for starter in starters) == [0] + [4] * 11
    assert db("""SELECT column_name, data_type FROM information_schema.columns
        WHERE table_name = 'releasetools_mutex' ORDER BY ordinal_position""") == [
        ["id", "character varying"],
        ["reason", "text"],
        ["owner", "text"],
        ["created_at", "timestamp without time zone"],
        ["expires_at", "timestamp without time zone"],
    ]


def test_rows_are_utc_whole_milliseconds_and_never_null(cli, db):
    record = cli.json("lock", "x", "-e", "never")["lock"]
    [[created, expires, age]] = db(
        f"SELECT created_at, expires_at, {UTC_NOW} - created_at FROM releasetools_mutex"
    )
    assert created == datetime.fromisoformat(record["createdAt"].rstrip("Z"))
    assert expires == datetime(9999, 12, 31)
    assert 0 <= age.total_seconds() < 600


def test_created_at_never_repeats_even_if_the_clock_steps_back(cli, db):
    cli.run("lock", "x", "--", "true")
    [[ahead]] = db("""UPDATE releasetools_mutex_history
        SET created_at = created_at + interval '1 hour' RETURNING created_at""")
    assert datetime.fromisoformat(cli.json("lock", "x")["lock"]["createdAt"].rstrip("Z")) > ahead


def test_a_table_from_before_owners_is_upgraded_with_its_locks(cli, db):
    db(f"{BEFORE_OWNERS}; INSERT INTO releasetools_mutex (id) VALUES ('old')")
    assert "incomplete" in cli.run("doctor").stdout
    assert db("SELECT to_regclass('releasetools_mutex_queue')") == [[None]]
    record = cli.json("status", "old")["lock"]
    assert [record[key] for key in ("owner", "reason", "expiresAt", "token")] == [
        None,
        "",
        None,
        None,
    ]
    cli.run("try-lock", "old", code=4)
    assert cli.json("prune")["count"] == 0
    assert cli.json("unlock", "old")["outcome"] == "unlocked"


def with_options(url, options):
    return f"{url}{'&' if '?' in url else '?'}options={options}"


def test_our_tables_go_beside_the_shared_one(cli, db, database):
    db(f"{BEFORE_OWNERS}; INSERT INTO releasetools_mutex (id) VALUES ('x'); CREATE SCHEMA app")
    cli.use(with_options(database, "-c+search_path%3Dapp,public")).run("try-lock", "x", code=4)
    assert db("SELECT count(*) FROM pg_tables WHERE schemaname = 'app'") == [[0]]


def test_doctor_names_the_schema_and_any_other_that_has_locks(cli, db, database):
    def in_schema(name):
        return cli.use(with_options(database, f"-csearch_path={name}"))

    db("CREATE SCHEMA alice; CREATE SCHEMA bob")
    in_schema("alice").run("lock", "x")
    assert in_schema("alice").json("doctor")["checks"][-1]["detail"] == "complete, in alice"
    assert "in bob. The locks in alice are separate" in in_schema("bob").run("doctor").stdout
    assert "no schema on the search path" in in_schema("nope").run("list", code=1).stderr


def test_the_two_tools_exclude_each_other(cli, db):
    cli.run("lock", "ours", "-e", "never")
    assert not peer_takes(db, "ours")
    assert peer_takes(db, "theirs")
    waiter = cli.queue("theirs")
    db("DELETE FROM releasetools_mutex WHERE id = 'theirs'")  # and sends no notification
    got(waiter)


def test_a_row_that_the_other_tool_replaced_is_not_ours(cli, db):
    holder = cli.hold("x", env={"BUILD_URL": "https://ci.example/1"})
    db("DELETE FROM releasetools_mutex")
    peer_takes(db, "x")
    holder.finish()
    record = cli.json("status", "x")["lock"]
    assert [record[key] for key in ("owner", "token", "host", "url")] == ["peer", None, None, None]
    [entry] = cli.json("history")["entries"]
    assert (entry["ending"], entry["endedAt"]) == ("unlocked", None)
    assert cli.json("renew", "x", "-o", "peer", "-e", "2h")["extended"]
    cli.run("unlock", "x", "-o", "peer")


def test_taking_waits_for_the_advisory_lock_and_then_sees_what_was_written(cli, db, database):
    cli.run("lock", "y")
    db(f"""ALTER DATABASE {urlsplit(database).path[1:]}
        SET default_transaction_isolation = 'serializable'""")
    waiter = cli.queue("y", "-i", "0")
    peer = mutex._store_at(database, mutex._Log())
    peer._ask("""BEGIN;
        SELECT pg_advisory_xact_lock(hashtext('x')), pg_advisory_xact_lock(hashtext('y'));
        INSERT INTO releasetools_mutex (id, owner) VALUES ('x', 'peer')""")
    taker = cli.start("lock", "x")
    until(
        lambda: db("""SELECT FROM pg_stat_activity
        WHERE wait_event = 'advisory' AND datname = current_database()""")
    )

    # Meanwhile a waiter's heartbeats go on, for they do not need that lock.
    beats = "SELECT lapses_at FROM releasetools_mutex_queue WHERE ids = '{y}'"
    earlier = db(beats)
    until(lambda: db(beats) > earlier)
    peer._ask("COMMIT")
    peer.close()
    taker.said("held by 'peer'")
    assert not waiter.stdout


def test_a_restricted_role_is_told_about_the_schema_command(cli, db, database):
    role = f"Odd-{uuid.uuid4().hex}"
    db(f"""CREATE ROLE "{role}" LOGIN PASSWORD '{PASSWORD}'""")
    db("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    parts = urlsplit(database)
    cli.use(parts._replace(netloc=f"{role}:{PASSWORD}@{parts.netloc.rpartition('@')[2]}").geturl())
    for _ in ("no tables", "no grants"):
        assert "mutex schema" in cli.run("lock", "x", code=1).stderr
        assert "mutex schema" in cli.run("doctor", code=1).stdout
        db(cli.run("schema", env={"MUTEX_DATABASE_URL": ""}).stdout)

    db(cli.run("schema").stdout)
    cli.run("doctor")
    cli.run("lock", "x", "-e", "1", "-w", "60")
    cli.run("lock", "x", "--", "true")
    assert cli.json("history")["count"] == 2
    db(f'DROP OWNED BY "{role}"; DROP ROLE "{role}"')


def test_history_and_the_queue_trim_themselves(cli, db):
    cli.run("lock", "kept", "-e", "never")
    cli.run("lock", "old", "--", "true")
    waiter = cli.queue("kept")
    waiter.process.kill()
    waiter.wait()
    db("""UPDATE releasetools_mutex_history SET ends_at = ends_at - interval '31 days';
        UPDATE releasetools_mutex_queue SET lapses_at = lapses_at - interval '1 hour'""")
    assert [entry["id"] for entry in cli.json("history")["entries"]] == ["kept"]
    assert cli.json("lock", "new")["lock"]["token"] == 3
    assert db("SELECT id FROM releasetools_mutex_history ORDER BY id") == [["kept"], ["new"]]
    assert db("SELECT count(*) FROM releasetools_mutex_queue") == [[0]]


def test_a_lock_is_durable_even_where_commits_are_not(cli, db, database):
    cli.run("list")
    db(f"""ALTER DATABASE {urlsplit(database).path[1:]} SET synchronous_commit = off;
        ALTER TABLE releasetools_mutex
          ADD mode TEXT DEFAULT current_setting('synchronous_commit')""")
    cli.run("lock", "x")
    assert db("SELECT mode FROM releasetools_mutex") == [["on"]]


def test_a_read_only_server_is_named_at_once(cli, db, database):
    cli.run("list")
    db(f"ALTER DATABASE {urlsplit(database).path[1:]} SET default_transaction_read_only = on")
    assert "use the primary" in cli.run("lock", "x", "-w", "forever", code=1).stderr


def test_a_failed_release_keeps_the_exit_code_and_says_how_to_free_the_lock(cli, db, database):
    wrapper = cli.start("lock", "x", "-q", "--", "sh", "-c", "echo in; cat; exit 7").said("in")
    refuse_releases(database)
    assert wrapper.finish() == 7
    assert "'x' is still held" in wrapper.stderr
    assert wrapper.stderr.endswith("mutex unlock 'x' --token 1\n")


def test_a_failed_release_does_not_fail_a_python_block(cli, db, database, caplog):
    with cli.in_this_process(), mutex.lock("x"):
        refuse_releases(database)
    assert caplog.messages[-1].endswith("mutex unlock 'x' --token 1")


def test_acquire_renew_and_release_are_one_round_trip_each(cli, postgres):
    with fresh_database(postgres.url("")) as url, Proxy(postgres.port) as proxy:
        cli.use(url).run("list")
        holder = cli.use(proxy.url(url)).hold("x", "-e", "9")
        until(lambda: any(b"greatest(least" in request for request in proxy.requests))
        holder.finish()
        queries = [request for request in proxy.requests if request.startswith(b"Q")]
        verbs = [b"INSERT INTO releasetools_mutex AS", b"UPDATE releasetools_mutex l", b"pg_notify"]
        writes = [query for query in queries if b"BEGIN" in query]
        assert [verb in query for verb, query in zip(verbs, writes, strict=True)] == [True] * 3
        # What lies between them is a holder's listening and looking for word of a break.
        assert (queries[0], queries[-1]) == (writes[0], writes[-1])


def test_the_oldest_supported_server(cli, old_postgres):
    with fresh_database(old_postgres.url()) as url:
        holder = cli.use(url).hold("--all", "a", "b", "-r", "é\\'")
        waiter = cli.queue("--any", "b", "a")
        assert cli.json("renew", "a")["lock"]["reason"] == "é\\'"
        holder.finish()
        assert (got(waiter)[:2], waiter.finish()) == (("b", 2), 0)
        assert (cli.json("history")["count"], cli.json("prune")["count"]) == (3, 0)
        cli.run("doctor")
