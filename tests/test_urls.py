"""Connection strings, as people paste them. Nothing here connects."""

import os
import re

import pytest

import mutex
from support.cli import OURS


class Remarks(mutex._Log):
    def __init__(self):
        self.warnings, self.details = [], []
        self.warn, self.debug = self.warnings.append, self.details.append


@pytest.fixture
def parse(monkeypatch):
    for name in list(os.environ):
        if re.match(OURS, name):
            monkeypatch.delenv(name)

    def parsed(url, **env):
        for name, value in {**env, "MUTEX_DATABASE_URL": url}.items():
            monkeypatch.setenv(name, value)
        parsed.log = Remarks()
        return mutex._store_at(mutex._configured_url(), parsed.log).target

    return parsed


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://u:p@h:1/d", ("h", 1, "u", "p", "d")),
        (" 'postgresql://u:p@h/d'\r\n", ("h", 5432, "u", "p", "d")),
        ('"POSTGRES://u:p@h"', ("h", 5432, "u", "p", "u")),
        ("postgresql+psycopg://u:p@h/d", ("h", 5432, "u", "p", "d")),
        ("postgres://u:p%40s%2Fs%25@h/d", ("h", 5432, "u", "p@s/s%", "d")),
        ("postgres://u:a#b?c@h/d", ("h", 5432, "u", "a#b?c", "d")),
        ("postgres://u:p@s:s@h/d", ("h", 5432, "u", "p@s:s", "d")),
        ("postgres://u:50%off%21@h/d", ("h", 5432, "u", "50%off%21", "d")),
        ("postgres://u:100%beef@h/d", ("h", 5432, "u", "100%beef", "d")),
        ("postgres://u:[a+b]@[::1]:6/d", ("::1", 6, "u", "[a+b]", "d")),
        ("postgres://postgres.ref:p@h/d", ("h", 5432, "postgres.ref", "p", "d")),
        ("postgres://u@/d?host=/run/pg&port=6", ("/run/pg", 6, "u", None, "d")),
        ("postgres://u@%2Frun%2Fpg/d", ("/run/pg", 5432, "u", None, "d")),
        ("postgres://h/d?user=me@corp&password=a@b", ("h", 5432, "me@corp", "a@b", "d")),
    ],
)
def test_parts(parse, url, expected):
    it = parse(url)
    assert (it.host, it.port, it.user, it.parameters.get("password"), it.database) == expected


def test_pgpassword_fills_only_a_missing_password(parse):
    assert parse("postgres://u@h/d", PGPASSWORD="env").parameters["password"] == "env"
    assert parse("postgres://u:url@h/d", PGPASSWORD="env").parameters["password"] == "url"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgres://u:s@ec#ret@h/d", "%23"),
        ("postgres://u:sec/ret@h/d", "%2F"),
        ("postgres://u:123/secret@h/d", "%2F"),
        ("postgres://u:12?secret@h/d", "%3F"),
        ("postgres://u:a@sec?ret=x@h/d", "%3F"),
        ("postgres://u:secret", "a number for the port"),
        ("postgres://u:secret@a,/d", "no host beside it"),
        ("postgres://u:secret@::1/d", "brackets"),
        ("postgres://u:secret@h:99999/d", "1 to 65535"),
        ("postgres://u:sec\nret@h/d", "line break"),
        ("postgres://u:p@h/d?sslmode=secret", "must be one of: verify-full"),
        ("postgres://u:p@h/d?sslnegotiation=secret", "postgres, direct"),
        ("postgres://u:p@h/d?connect_timeout=secret", "connect_timeout"),
        ("postgres://u:p@h/d?channel_binding=require", "needs TLS"),
        ("mysql://u:secret@h/d", "must be postgres://"),
        ("host=h password=secret", "must be postgres://"),
        ("sqlite://secret.db", "ABSOLUTE"),
    ],
)
def test_a_bad_url_is_explained_and_not_echoed(parse, url, message):
    with pytest.raises(mutex.ConfigError, match=message) as caught:
        parse(url)
    assert "sec" not in str(caught.value)
    assert "ret" not in str(caught.value)


@pytest.mark.parametrize(
    ("query", "env", "tls", "warning"),
    [
        ("", "", "disable", "not encrypted"),
        ("sslmode=disable", "require", "disable", "not encrypted"),
        ("", "require", "verify-full", None),
        ("sslMode=Require", "", "verify-full", None),
        ("sslmode=allow", "", "verify-full", None),
        ("sslmode=no-verify", "", "no-verify", None),
        ("ssl=true", "disable", "verify-full", None),
        ("sslrootcert=system", "", "verify-full", None),
        ("sslcert=c&sslkey=k", "", "verify-full", None),
        ("sslmode=require&uselibpqcompat=true", "", "no-verify", "uselibpqcompat"),
        ("sslmode=require&sslrootcert=r&uselibpqcompat=true", "", "verify-ca", "uselibpqcompat"),
        ("sslmode=verify-full&uselibpqcompat=true", "", "verify-full", None),
    ],
)
def test_which_tls_applies(parse, query, env, tls, warning):
    assert parse(f"postgres://u:p@db.example/d?{query}", PGSSLMODE=env).tls == tls
    assert [warning in text for text in parse.log.warnings] == [True] * bool(warning)
    assert f"{tls} applies" in parse.log.details[-1]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]", "%2Frun"])
def test_plain_text_to_this_machine_needs_no_warning(parse, host):
    parse(f"postgres://u@{host}/d?pgbouncer=true&schema=app")
    assert parse.log.warnings == []
    assert "pgbouncer, schema" in parse.log.details[0]
