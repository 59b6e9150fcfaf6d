"""Release 1.0.0, taken from git history. Vendored copies of it share stores with today's file."""

import atexit
import copy
import functools
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.cli import ROOT, clean_env
from support.warm import WarmPython

RELEASE = "bdaa0d1e19bbd80d665f219546b36533cfe8e4c0"


def released_file(name, checkout=ROOT):
    """The bytes of a file as release 1.0.0 had it."""
    shown = subprocess.run(
        ["git", "-C", checkout, "show", f"{RELEASE}:{name}"], capture_output=True
    )
    if shown.returncode:
        raise RuntimeError(
            f"the tests run release 1.0.0 from commit {RELEASE[:7]}, which git cannot read in"
            f" {checkout}. In a shallow clone, run `git fetch --unshallow`; in a workflow, give"
            f" actions/checkout `fetch-depth: 0`. git said: {shown.stderr.decode().strip()}"
        )
    return shown.stdout


@functools.cache
def old_script():
    """The path of 1.0.0's mutex.py. Any user can read it, and its bytecode is cached."""
    source = released_file("mutex.py")
    folder = Path(tempfile.mkdtemp(prefix="mutex-1.0.0-"))
    folder.chmod(0o755)
    maker = os.getpid()
    atexit.register(lambda: os.getpid() == maker and shutil.rmtree(folder))
    (folder / "mutex.py").write_bytes(source)
    (folder / "command.py").write_text("import mutex\n\nmutex.main()\n")
    py_compile.compile(folder / "mutex.py", doraise=True)
    return folder / "mutex.py"


def old_command():
    """1.0.0's command line. Python looks beside a script first, whatever PYTHONPATH says."""
    return [sys.executable, str(old_script().with_name("command.py"))]


@functools.cache
def _warm():
    return WarmPython(old_command(), old_script().parent, clean_env(os.devnull))


def old_copy(cli):
    """A twin of a support.cli.Mutex that runs 1.0.0.

    The two share their environment, home and store, and what the twin starts ends with `cli`.
    So `old_copy(cli).serve()` puts an old server in front of both.
    """
    twin = copy.copy(cli)
    twin.command, twin.warm = old_command(), cli.warm and _warm()
    return twin


def without_profiles(cli):
    """A twin that goes straight to the store, while `cli` goes through its server."""
    twin = copy.copy(cli)
    twin.env = {**cli.env, "XDG_CONFIG_HOME": str(cli.folder / "no-profiles")}
    return twin


def both_copies(cli, route):
    """(1.0.0, today's file) on cli's store. Each uses the other's server, if the route has it."""
    old = old_copy(cli)
    if route == "old_client_new_server":
        cli.serve()
        return old, without_profiles(cli)
    if route == "new_client_old_server":
        old.serve()
        return without_profiles(old), cli
    assert route == "direct"
    return old, cli
