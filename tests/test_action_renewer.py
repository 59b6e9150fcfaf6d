"""The process that renews a job's lock, and the lease that it leaves behind."""

import json
import os
import shutil
import signal

import mutex
from support.oncall import instant
from support.postgres import fresh_database
from support.processes import alive, until
from support.runner import Runner, locks


def renewed_again(cli):
    before = locks(cli)["a"]["expiresAt"]
    until(lambda: locks(cli)["a"]["expiresAt"] > before)


def noted_deadline(job):
    """Until when a renewer keeps trying while the store is away."""
    (held,) = job.temp.glob("*/step-*/held")
    return json.loads(held.read_text())[2]


def test_a_file_in_the_url_may_be_relative_to_the_workspace(tmp_path, cli, postgres):
    with fresh_database(postgres.url()) as url:
        relative = url.replace(str(postgres.ca), "ca.pem")
        with Runner(tmp_path, MUTEX_DATABASE_URL=relative) as runner:
            job = runner.job()
            shutil.copy(postgres.ca, job.workspace / "ca.pem")
            job.use("id: a, expiration: 9")
            renewed_again(cli.use(url))
            assert "Released 'a'" in job.end().text and relative != url


def test_check_replaces_a_renewer_that_has_been_killed(runner, cli):
    job = runner.job()
    job.use("id: a, expiration: 15")
    (renewer,) = until(job.renewers)
    os.kill(renewer, signal.SIGKILL)
    before, deadline = locks(cli)["a"]["expiresAt"], noted_deadline(job)
    job.use("id: a, command: check")
    assert locks(cli)["a"]["expiresAt"] > before and noted_deadline(job) > deadline
    renewed_again(cli)
    assert not job.end().warnings


def test_check_leaves_one_renewer(runner, cli):
    job = runner.job()
    job.use("id: a, expiration: 9")
    (first,) = until(job.renewers)
    renewed_again(cli)
    job.use("id: a, command: check")
    until(lambda: not alive(first))
    assert len(job.renewers()) == 1


def test_a_runs_lock_has_its_whole_lease_when_a_job_ends(runner, cli):
    job = runner.job()
    job.use("id: a, scope: run")
    before = instant(locks(cli)["a"]["expiresAt"])
    job.end()
    assert instant(locks(cli)["a"]["expiresAt"]) > before


def test_time_behind_one_leg_of_a_run_does_not_count_once_another_has_ended(runner, cli):
    legs = [runner.job(GITHUB_RUN_ID="50") for _ in range(2)]
    for leg in legs:
        leg.use("id: a, scope: run, expiration: 15")
    legs[0].end()
    waiter = runner.job().start("id: a, expiration: 2").said("Waiting for")
    renewed_again(cli)
    renewed_again(cli)
    assert waiter.process.poll() is None


def begin_to_unlock(cli, job):
    """The first half of an unlock of `a`. Returns when the renewer has heard of it."""
    store = mutex._store_at(cli.env["MUTEX_DATABASE_URL"], mutex._Log())
    held = store.look(("a",), False).state.locks
    ending = mutex._Ending("unlocked", "on call")
    store.revoke(held, ending)
    until(lambda: list(job.temp.glob("*/step-*/lost")))
    return lambda: store.drop(held, ending)


def test_a_job_fails_if_its_lock_was_unlocked_for_someone_else(runner, cli):
    job = runner.job()
    job.use("id: a")
    (renewer,) = until(job.renewers)
    finish_unlocking = begin_to_unlock(cli, job)
    os.kill(renewer, signal.SIGKILL)  # or it might look while the lock is free
    finish_unlocking()
    cli.run("lock", "a", "-e", "1h")
    assert "someone else took it" in job.end(ok=False).errors


def test_a_mild_loss_does_not_hide_a_grave_one(runner, cli):
    job = runner.job()
    job.use('all: "a\\nb"')
    begin_to_unlock(cli, job)()
    cli.run("break", "b", "-r", "in the way", "--now")
    until(lambda: not job.renewers())
    assert "lost the lock 'b'" in job.end(ok=False).errors
