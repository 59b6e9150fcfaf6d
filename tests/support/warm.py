"""Runs short commands in forks of a Python that has already imported mutex.

Starting Python and importing take most of such a command's time. A fork is still a process of its
own, with its own session, folder, environment and connections, and it runs mutex.main().
"""

import contextlib
import importlib
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

IMPORTED_LATE = ["argparse", "pg8000.native", "sqlite3", "ssl", "tomllib", "urllib.request"]
READ_AT_START = "PYTHON|LANG|LC_|LD_|TZ$|OPENSSL_"


def _read_at_start(env):
    return {name: value for name, value in env.items() if re.match(READ_AT_START, str(name))}


class WarmPython:
    """Stands in for `command`, which runs the mutex.py in `folder`. Threads may share it."""

    def __init__(self, command, folder, env):
        self._command, self._folder, self._env, self._idle = command, folder, env, []

    def suits(self, command, args, env):
        """Programs and servers inherit much from how mutex was started, so they start afresh."""
        return (
            command == self._command
            and _read_at_start(env) == _read_at_start(self._env)
            and not {"--", "server"} & set(args)
        )

    def run(self, args, env, cwd, timeout):
        """As subprocess.run, with no input and with output captured."""
        umask = int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8)
        with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
            code = self._fork_and_wait((args, env, str(cwd), umask, out.name, err.name), timeout)
            texts = [file.read().decode("utf-8", "surrogateescape") for file in (out, err)]
        return subprocess.CompletedProcess(args, code, *texts)

    def _fork_and_wait(self, job, timeout):
        try:
            parent = self._idle.pop()
        except IndexError:
            parent = self._start()
        parent.stdin.write(pickle.dumps(job))
        pid = int(parent.stdout.readline())
        try:
            if not select.select([parent.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(job[0], timeout)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            parent.communicate()
            raise
        code = int(parent.stdout.readline())
        self._idle.append(parent)
        return code

    def _start(self):
        # With -P, our http.py does not hide Python's. It ends with us, when its input closes.
        return subprocess.Popen(
            [sys.executable, "-P", __file__, self._folder],
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )


def _become(args, env, cwd, umask, out, err):
    os.setsid()
    os.chdir(cwd)
    os.umask(umask)
    for descriptor, path in enumerate([os.devnull, out, err]):
        opened = os.open(path, os.O_RDWR)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update({os.fsdecode(name): os.fsdecode(value) for name, value in env.items()})
    sys.argv = ["mutex", *args]


def _serve(folder):
    """Reports each fork's pid, and then its exit code. Only a fork gets to main()."""
    sys.path.insert(0, folder)
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    import mutex

    while sys.stdin.buffer.peek(1):
        job = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            _become(*job)
            sys.exit(mutex.main())
        os.write(1, b"%d\n" % pid)
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    _serve(sys.argv[1])
