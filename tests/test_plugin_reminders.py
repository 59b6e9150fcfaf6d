"""The prompt hook and the status line, with neither a store nor `mutex` in reach."""

import fcntl
import json
from datetime import datetime, timedelta, timezone

import pytest
from test_plugin import HOST, ME, NO_AGENT, OTHER_SESSION, PLUGIN, Machine


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.note.parent.mkdir(parents=True)
    del machine.env["MUTEX_DATABASE_URL"]
    yield machine
    assert not machine.log.exists()


def entry(minutes, **changes):
    expiry = datetime.now(timezone.utc) + timedelta(minutes=minutes)
    expires = expiry.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"id": "staging", "owner": ME, "session": "one", "expiresAt": expires, **changes}


def write(machine, *entries):
    machine.note.write_text(json.dumps({"locks": entries}))


def hook(machine, root=PLUGIN, **options):
    [group] = json.loads((PLUGIN / "hooks/hooks.json").read_text())["hooks"]["UserPromptSubmit"]
    [command] = [hook["command"] for hook in group["hooks"]]
    said = machine.run("sh", "-c", command, CLAUDE_PLUGIN_ROOT=str(root), **options)
    if not said:
        return ""
    answer = json.loads(said)["hookSpecificOutput"]
    assert answer["hookEventName"] == "UserPromptSubmit"
    return answer["additionalContext"]


def test_it_speaks_once_at_ten_minutes_at_two_and_after_expiry(machine):
    write(machine, entry(11, nudged=[]))
    assert hook(machine) == ""
    for minutes, words in [(9.9, "ask the user"), (1.9, "ask the user"), (-1, "Stop the work")]:
        write(machine, entry(minutes, nudged=machine.noted()[0]["nudged"]))
        assert words in hook(machine)
        assert hook(machine) == ""


@pytest.mark.parametrize("minutes", [5, -5])
def test_another_conversation_gets_context_and_uses_up_nothing(machine, minutes):
    write(machine, entry(minutes))
    said = hook(machine, **OTHER_SESSION)
    assert "context only" in said
    assert ME in said
    assert hook(machine, **OTHER_SESSION) == ""
    assert "that you" in hook(machine)


def test_an_old_entry_stays_until_its_holder_has_heard(machine):
    write(machine, entry(-100_000), entry(5, id="other", owner="them", session="two"))
    assert "staging" not in hook(machine, **OTHER_SESSION)
    assert "that you took has expired" in hook(machine)
    assert [entry["id"] for entry in machine.noted()] == ["other"]


def test_the_session_id_may_come_on_stdin(machine):
    write(machine, entry(5, owner=f"codex@{HOST}:one"))
    for session, is_mine in [("two", False), ("one", True)]:
        event = {"stdin": json.dumps({"session_id": session}), **NO_AGENT}
        assert ("staging" in machine.helper("statusline", **event)) == is_mine
        assert ("that you hold" in hook(machine, **event)) == is_mine


def test_geminis_hook_knows_the_lock_that_its_shell_took_without_a_session_id(machine):
    write(machine, entry(5, owner=f"gemini@{HOST}", session=None))
    answer = json.loads(machine.helper("nudge", GEMINI_SESSION_ID="g", **NO_AGENT))
    assert answer["hookSpecificOutput"]["hookEventName"] == "BeforeAgent"
    assert "that you hold" in answer["hookSpecificOutput"]["additionalContext"]


@pytest.mark.parametrize(
    "content",
    [b"", b'{"locks": [{"id"', b"\xff\x00", b"[]", b'{"locks": 3}', b"[" * 100_000],
    ids=lambda content: repr(content[:12]),
)
def test_a_damaged_note_breaks_no_prompt(machine, content):
    machine.note.write_bytes(content)
    assert hook(machine) == machine.helper("statusline") == ""


def test_damaged_entries_do_not_hide_a_sound_one(machine):
    faults = [{"id": 1}, {"owner": None}, {"expiresAt": "soon"}, {"expiresAt": 1}, {"nudged": 1}]
    damaged = [None, "x", [], {}, *(entry(5, **fault) for fault in faults)]
    write(machine, *damaged, entry(5, id="sound\n\x1b[2J"))
    assert machine.helper("statusline", NO_COLOR="1").split()[:-1] == ["🔒", r"sound\n\x1b[2J"]
    [line] = hook(machine).splitlines()
    assert "sound" in line


def test_a_frozen_writer_neither_hangs_nor_silences_the_hook(machine):
    write(machine, entry(5))
    with open(f"{machine.note}.lock", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        assert "ask the user" in hook(machine)


@pytest.mark.parametrize("working", ["python", "py"])
def test_the_hook_passes_over_the_stores_stub(machine, working):
    machine.as_on_windows(working)
    write(machine, entry(5))
    assert "that you hold" in hook(machine, stdin='{"session_id": "one"}', **NO_AGENT)


def test_a_missing_helper_does_not_block_the_prompt(machine):
    """Python exits with 2 then, which is how a hook rejects a prompt."""
    assert hook(machine, root=machine.home, code=1) == ""


@pytest.mark.parametrize(
    ("minutes", "line"),
    [
        (42.99, "🔒 staging 42m\n"),
        (65.99, "🔒 staging 1h05m\n"),
        (9.99, "\x1b[33m🔒 staging 9m\x1b[0m\n"),
        (1.99, "\x1b[31m🔒 staging 1m\x1b[0m\n"),
        (-1, ""),
    ],
)
def test_statusline(machine, minutes, line):
    write(machine, entry(minutes), entry(30, id="theirs", owner="them", session="two"))
    assert machine.helper("statusline", PYTHONIOENCODING="ascii") == line
