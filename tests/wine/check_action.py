"""The Python side of the Action. Its bash and Node.js are not run here."""

from support.processes import until
from wine.rig import dos

# Windows replaces no file that someone has open, and the renewer keeps reading these.
WRITE_UNDER_A_READER = """
import mutex, threading

step = mutex._Step(".")
step.write("python", "before")
reader = open("python")
threading.Timer(0.2, reader.close).start()
step.write("python", "after")
print(step.read("python"))
"""


def test_a_job_locks_renews_and_releases(windows):
    step = windows.folder / "job/step-1"
    step.mkdir(parents=True)
    job = {
        "GITHUB_OUTPUT": dos(windows.folder / "outputs"),
        "GITHUB_ENV": dos(windows.folder / "variables"),
        "MUTEX_INPUT_COMMAND": "lock",
        "MUTEX_INPUT_ID": "x",
        "MUTEX_INPUT_EXPIRATION": "12",
    }
    try:
        windows.run_leaving_a_process("--action", "main", dos(step), env=job)
        first = windows.json("status", "x")["lock"]["expiresAt"]
        until(lambda: windows.json("status", "x")["lock"]["expiresAt"] > first)
    finally:
        windows.run("--action", "post", dos(step), env=job)
    windows.run("status", "x", code=4)


def test_a_steps_file_is_replaced_while_it_is_being_read(windows):
    script = windows.python(WRITE_UNDER_A_READER)
    assert (script.wait(), script.stdout) == (0, "after\n")
