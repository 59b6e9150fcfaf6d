"""A program and its descendants do not outlive the lock."""

import signal

import pytest

from support.processes import until
from wine.rig import MUTEX, PYTHON, each_store

CONTROL_C_EXIT = 0xC000013A


def stopped(family):
    return not any(member.alive for member in family)


def held(windows):
    return windows.run("status", "x", code=None).returncode == 0


def start_timed(windows, workers, *options):
    """The last option takes a time: the shortest in which this machine gets the family going."""
    for seconds in (5, 15, 40):
        holder = windows.start("lock", "x", *options, seconds, *workers.program("family"))
        if family := workers.family(holder):
            return holder, family
    pytest.fail(f"the family never got going: {holder.stderr}")


@each_store
def test_break_stops_the_family_before_the_next_program_starts(windows, workers):
    holder = windows.start("lock", "x", *workers.program("family"))
    family = workers.family()
    waiter = windows.start("lock", "x", *workers.program()).said("Waiting for")
    breaker = windows.start("break", "x", "-r", "it hangs")
    successor = workers.next()
    assert stopped(family)
    assert int(successor.token) > int(family[0].token)
    assert (breaker.wait(), holder.wait()) == (0, 4)
    assert "it hangs" in holder.stderr
    successor.finish()
    assert waiter.wait() == 0


def test_a_lost_lock_stops_the_family(windows, workers):
    holder = windows.start("lock", "x", *workers.program("family"))
    family = workers.family()
    windows.run("break", "x", "--now", "-r", "at once")
    assert holder.wait() == 4
    assert stopped(family)


def test_a_lease_that_is_not_renewed_stops_the_family(windows, workers):
    holder, family = start_timed(windows, workers, "--no-renew", "--on-lost", "stop", "-e")
    windows.start("lock", "x", *workers.program())
    workers.next()
    assert stopped(family)
    assert holder.wait() == 4


def test_max_hold_stops_the_family(windows, workers):
    holder, family = start_timed(windows, workers, "--max-hold")
    assert holder.wait() == 124
    assert stopped(family)
    assert not held(windows)


@pytest.mark.parametrize("installed", [False, True], ids=["python", "mutex.exe"])
def test_killing_mutex_stops_the_family(windows, workers, installed):
    if installed:
        windows.install()
    holder = windows.start("lock", "x", *workers.program("family"))
    family = workers.family()
    holder.signal(signal.SIGKILL)
    until(lambda: stopped(family))
    assert held(windows), "the lease decides"


def test_the_outer_of_two_locks_stops_the_inner_ones_family(windows, workers):
    outer = windows.start("lock", "x", "--", *MUTEX, "lock", "y", *workers.program("family"))
    family = workers.family()
    windows.run("break", "x", "-r", "it hangs")
    assert stopped(family)
    assert outer.wait() == 4


def test_what_a_finished_program_leaves_runs_on(windows, workers):
    holder = windows.start("lock", "x", *workers.program("family"))
    program, *descendants = workers.family()
    program.finish()
    assert holder.wait() == 0
    assert not held(windows)
    assert all(descendant.answers() for descendant in descendants)


def test_a_frozen_mutex_stops_the_family_only_when_it_wakes(windows, workers):
    """The limit that windows.md states: there is no second process to keep the deadline."""
    holder, family = start_timed(windows, workers, "-e")
    holder.signal(signal.SIGSTOP)
    until(lambda: not held(windows))
    assert all(member.answers() for member in family)
    holder.signal(signal.SIGCONT)
    assert holder.wait() == 4
    assert stopped(family)


@pytest.mark.parametrize("status", [256, CONTROL_C_EXIT], ids=hex)
def test_the_exit_status_is_the_programs(windows, status):
    program = f"import ctypes; ctypes.windll.kernel32.ExitProcess({status})"
    assert windows.on_console("lock", "x", "--", PYTHON, "-c", program).status() == status
    assert not held(windows)


def test_ctrl_c_ends_the_family_and_releases(windows, workers):
    holder = windows.on_console("lock", "x", *workers.program("family"))
    family = workers.family()
    holder.press_ctrl_c()
    assert holder.status() == CONTROL_C_EXIT
    assert stopped(family)
    assert not held(windows)


@each_store
def test_ctrl_c_while_waiting_leaves_the_queue(windows):
    windows.run("lock", "x", "-e", "1h")
    waiter = windows.on_console("lock", "x").said("Waiting for")
    waiter.press_ctrl_c()
    assert waiter.status() == 130
    assert windows.json("status", "x")["waiters"] == []


def test_a_batch_file_is_found_by_its_name(windows):
    (windows.home / "deploy.cmd").write_bytes(b"@echo %MUTEX_LOCK_ID% %1\r\n@exit /b 3\r\n")
    assert windows.run("lock", "x", "--", "deploy", "two words", code=3).stdout == 'x "two words"\n'


def test_a_program_that_cannot_run(windows):
    windows.run("lock", "x", "--", "no-such-program", code=127)
    (windows.folder / "job.txt").write_text("no program")
    assert "./job.txt" not in windows.run("lock", "x", "--", "job.txt", code=126).stderr
    assert not held(windows)
