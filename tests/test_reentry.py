"""Re-entry never enters what another tool will free, and never lets a token go backwards."""

import pytest

from support.cli import got
from support.postgres import sql


@pytest.mark.parametrize("queued", ["postgres", "server"], indirect=True)
def test_a_lock_of_the_other_tool_is_not_entered(queued):
    """releasetools/mutex frees it when its program ends, whoever has come in meanwhile."""
    database = queued.env["MUTEX_DATABASE_URL"]
    queued.run("lock", "x", "-o", "me", "--reentrant")  # a history row, which is not the new lock's
    [[theirs]] = sql(
        database,
        """UPDATE releasetools_mutex SET created_at = created_at + interval '1 millisecond'
        RETURNING expires_at""",
    )
    entering = ["try-lock", "--reentrant", "-o", "me", "-e", "1h"]
    for ids in (["x"], ["--all", "x", "y"]):
        assert queued.run(*entering, *ids, "--", "echo", "ran", code=4).stdout == ""
    assert sql(database, "SELECT id, expires_at FROM releasetools_mutex") == [["x", theirs]]
    assert queued.json(*entering, "--any", "x", "y")["id"] == "y"


@pytest.mark.parametrize("anywhere", ["github", "sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("held_too", [False, True], ids=["b-free", "b-held"])
def test_entering_with_more_ids_keeps_each_ids_tokens_rising(anywhere, held_too):
    mine = ["--reentrant", "-o", "me"]
    anywhere.run("lock", "a", *mine)
    for _ in range(2):
        earlier = int(anywhere.run("lock", "b", "--", "printenv", "MUTEX_FENCING_TOKEN").stdout)
    if held_too:
        anywhere.run("lock", "b", *mine)
    both = anywhere.hold("--all", "a", "b", *mine)
    assert both.finish() == 0
    anywhere.run("unlock", "--all", "a", "b", "-o", "me")
    later = [anywhere.json("lock", name)["lock"]["token"] for name in "ab"]
    assert earlier < got(both)[1] < min(later)
