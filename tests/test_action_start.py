"""How the Action starts mutex.py, and what it leaves on the runner."""

import os
import subprocess

import pytest

from mutex import __version__
from support.act import copy_action
from support.runner import BASH, Runner


@pytest.fixture
def job(tmp_path):
    with Runner(tmp_path, MUTEX_DATABASE_URL=f"sqlite://{tmp_path}/locks.db") as runner:
        job = runner.job()
        job.precompiled = False
        yield job


def test_later_starts_in_a_job_run_from_bytecode(job):
    job.env.update(PYTHONDONTWRITEBYTECODE="1")
    job.use("command: lock, id: a, renew: false")
    # Python trusts bytecode by its source's size and date, so only a start that compiles fails.
    (source,) = job.temp.rglob("mutex.py")
    before = source.stat()
    source.write_text("?" * before.st_size)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    job.use("command: lock, id: b, renew: false")
    assert job.end().text.count("Released") == 2


def test_each_version_in_a_job_runs_its_own_code(job):
    ours, job.action = job.action, job.workspace / "vendored"
    copy_action(job.action)
    source = job.action / "mutex.py"
    source.write_text(source.read_text().replace(f'"{__version__}"', '"9.9.9"', 1))
    assert job.use("command: lock, id: a, renew: false").outputs["version"] == "9.9.9"
    job.action = ours
    assert job.use("command: unlock, id: a").outputs["version"] == __version__


@pytest.mark.parametrize("path", [False, True], ids=["plainly", "on PYTHONPATH"])
def test_nothing_in_the_workspace_is_imported_in_place_of_mutex(job, path):
    names = ["mutex", "start", *(() if path else ("json", "linecache", "sitecustomize"))]
    for name in names:
        (job.workspace / f"{name}.py").write_text(f"open({str(job.temp / 'ran')!r}, 'w')")
    if path:
        job.env.update(PYTHONPATH=job.workspace, PYTHONSAFEPATH="1")
    job.env["PATH"] = f"{os.environ['MUTEX_TEST_NEW_BIN']}:{job.env['PATH']}"
    assert job.use("command: lock, id: a").status == "locked"
    assert "Released 'a'" in job.end().text
    assert not (job.temp / "ran").exists()


def test_a_containers_root_leaves_no_folder_that_the_runner_cannot_clear(job):
    script = """
        chown -R 1001:1002 "$RUNNER_TEMP"
        bash "$GITHUB_ACTION_PATH/contrib/post-step/prepare.sh"
        . "$GITHUB_OUTPUT"
        python3 "$RUNNER_TEMP/$start" --action main "$RUNNER_TEMP/$step" >&2
        find "$RUNNER_TEMP" -type d -printf '%U:%G %f\\n'
    """
    env = {**job.env, "GITHUB_ACTION_PATH": job.action, "GITHUB_OUTPUT": job.temp / "output"}
    env.update(MUTEX_INPUT_COMMAND="lock", MUTEX_INPUT_ID="a", MUTEX_INPUT_RENEW="false")
    as_root = [] if os.geteuid() == 0 else ["fakeroot"]
    folders = subprocess.check_output([*as_root, *BASH, "-c", script], env=env, text=True)
    assert {"1001:1002 mutex-post-step", "1001:1002 __pycache__"} <= set(folders.splitlines())
    assert {line.split()[0] for line in folders.splitlines()} == {"1001:1002"}
