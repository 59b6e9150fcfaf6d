"""Runs the real command under Wine, and watches the programs that it runs."""

import contextlib
import importlib.resources
import io
import os
import select
import socket
import subprocess
import threading
import zipfile
from pathlib import Path

import pytest

from support.cli import ROOT, Mutex, Running
from support.processes import until

INSIDE = Path(__file__).with_name("inside")


def dos(path):
    """Wine shows this machine's root as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


PYTHON_HOME = Path(os.environ["MUTEX_TEST_WINDOWS"], "python")
PYTHON = dos(PYTHON_HOME / "python.exe")
MUTEX = [PYTHON, "-m", "mutex"]


def write_launcher(path, source):
    """An .exe as pip makes one for a command: its launcher, a #! line, and the code in a zip."""
    launcher = importlib.resources.files("pip._vendor.distlib") / "t64.exe"
    code = io.BytesIO()
    with zipfile.ZipFile(code, "w") as archive:
        archive.writestr("__main__.py", source)
    path.write_bytes(launcher.read_bytes() + f'#!"{PYTHON}"\n'.encode() + code.getvalue())


class Piped(Running):
    """Windows' Python does not start under Wine if its output is a file of the host's."""

    def __init__(self, argv, env, folder):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            argv, env=env, cwd=folder, start_new_session=True, text=True, errors="replace", **pipes
        )
        self.pid = self.process.pid
        self._out, self._err = [], []
        self._readers = [
            threading.Thread(target=lines.extend, args=[pipe], daemon=True)
            for lines, pipe in ((self._out, self.process.stdout), (self._err, self.process.stderr))
        ]
        for reader in self._readers:
            reader.start()

    def _text(self, lines):
        if self.process.poll() is not None:
            for reader in self._readers:
                reader.join(0.5)  # no longer, since a survivor may hold the pipe open
        return "".join(lines)

    stdout = property(lambda self: self._text(self._out))
    stderr = property(lambda self: self._text(self._err))


class OnConsole(Piped):
    def press_ctrl_c(self):
        print(file=self.process.stdin, flush=True)

    def status(self):
        """All 32 bits of it, of which a process outside Wine sees 8."""
        assert self.wait() == 0, self.stderr
        return int(self.stdout.split()[-1], 16)


class Windows(Mutex):
    def __init__(self, folder):
        super().__init__(folder)
        self.command = ["wine", *MUTEX]
        self.env.update(
            PYTHONPATH=dos(ROOT),
            WINEPATH=f"{dos(PYTHON_HOME)};{dos(PYTHON_HOME / 'Library/bin')};{dos(self.home)}",
            XDG_CONFIG_HOME=dos(self.home / ".config"),
            XDG_STATE_HOME=dos(self.home / ".local/state"),
            LC_ALL="C.UTF-8",  # in which Wine reads its arguments
        )

    def run(self, *args, **options):
        try:
            return super().run(*args, **options)
        except AssertionError as error:  # xdist cannot report the bytes of Windows' code page
            raise AssertionError(f"{args}: {error}".encode(errors="replace").decode()) from None

    def launch(self, *argv, env=None, kind=Piped):
        argv = ["wine", *map(str, argv)]
        self._started.append(kind(argv, {**self.env, **(env or {})}, self.folder))
        return self._started[-1]

    def start(self, *args, env=None):
        return self.launch(*self.command[1:], *args, env=env)

    def run_leaving_a_process(self, *args, env=None):
        """run() would wait for that process, to which Wine leaks the host's stderr."""
        command = self.start(*args, env=env)
        assert command.wait() == 0, command.stdout + command.stderr

    def on_console(self, *args):
        return self.launch(PYTHON, dos(INSIDE / "console.py"), *MUTEX, *args, kind=OnConsole)

    def python(self, source, *args):
        return self.launch(PYTHON, "-c", source, *args)

    def install(self):
        """Puts mutex.exe on the path, and uses that from now on."""
        write_launcher(self.home / "mutex.exe", "from mutex import main; main()")
        self.command = ["wine", dos(self.home / "mutex.exe")]

    def write_server_profile(self, address=None, extra=""):
        super().write_server_profile(address, extra)
        text = self.profiles.read_text().replace(f'"{self.folder}"', f"'{dos(self.folder)}'")
        self.profiles.write_text(text)


class Worker:
    """A process of inside/worker.py. It lives as long as its connection to us does."""

    def __init__(self, connection):
        self._connection = connection
        connection.settimeout(45)
        with connection.makefile() as reader:
            self.name, self.token = reader.readline().split()

    @property
    def alive(self):
        return not select.select([self._connection], [], [], 0)[0]

    def answers(self):
        self._connection.sendall(b"?")
        return self._connection.recv(1) == b"!"

    def finish(self):
        self._connection.close()


class Workers:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(45)
        self._seen = []

    def program(self, name="program"):
        """`family` also leaves an orphan that is detached from its console and its group."""
        return ["--", PYTHON, dos(INSIDE / "worker.py"), self._listener.getsockname()[1], name]

    def next(self):
        self._seen.append(Worker(self._listener.accept()[0]))
        return self._seen[-1]

    def family(self, holder=None):
        """The program, its child and its orphan. None if `holder` ends before all three are up."""

        def calling():
            return select.select([self._listener], [], [], 0)[0]

        members = {}
        while len(members) < 3:
            until(lambda: calling() or (holder and holder.process.poll() is not None))
            if not calling():
                return None
            with contextlib.suppress(ConnectionError, ValueError):  # ended before it gave its name
                worker = self.next()
                members[worker.name] = worker
        return [members[name] for name in ("family", "child", "orphan")]

    def close(self):
        self._listener.close()
        for worker in self._seen:
            worker.finish()


each_store = pytest.mark.parametrize("windows", ["sqlite", "postgres", "server"], indirect=True)
