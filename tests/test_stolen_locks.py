"""A release that had to be tried again still tells a stolen lock from its own lost reply."""

import pytest

import mutex
from support.postgres import fresh_database, sql
from support.proxy import Proxy

LOGIN, RELEASE = b"user\0admin\0", b"DELETE FROM releasetools_mutex l"
THEFTS = {
    "freed": "DELETE FROM releasetools_mutex",
    "taken": """UPDATE releasetools_mutex
        SET owner = 'thief', created_at = created_at + interval '1 millisecond'""",
}


@pytest.fixture
def link(postgres):
    with fresh_database(postgres.url("")) as url, Proxy(postgres.port) as proxy:
        proxy.direct, proxy.front = url, proxy.url(url)
        yield proxy


@pytest.mark.parametrize("theft", THEFTS)
@pytest.mark.parametrize("failing", [LOGIN, RELEASE], ids=["login", "request"])
def test_a_try_that_never_reached_the_store_hides_no_theft(link, cli, theft, failing):
    holder = cli.use(link.front).hold("x", "-e", "1h")
    link.intercept(failing)
    link.cut()
    sql(link.direct, THEFTS[theft])
    holder.finish()
    assert link.intercepted == 1
    assert "lost the lock 'x'" in holder.stderr
    assert "Released" not in holder.stderr


def test_nor_from_a_python_block(link, cli):
    with cli.use(link.front).in_this_process(), pytest.raises(mutex.LockLost), mutex.lock("x"):
        link.intercept(LOGIN)
        link.cut()
        sql(link.direct, THEFTS["taken"])
    assert link.intercepted == 1


def test_a_lost_reply_is_no_theft_even_when_the_next_holder_is_in(link, cli):
    holder = cli.use(link.front).hold("x")
    link.lose_reply(RELEASE, then=lambda: cli.use(link.direct).run("lock", "x"))
    assert (holder.finish(), link.lost) == (0, 1)
    assert "lost the lock" not in holder.stderr
