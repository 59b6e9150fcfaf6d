import contextlib
import os
import subprocess
from urllib.parse import quote, urlsplit

import pytest

from wine.rig import Windows, Workers, dos


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """Keeps Wine's services up, which else would start with a test and inherit its pipes."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wine", "cmd", "/c", "exit"], check=True, stdin=subprocess.DEVNULL, **quiet)
    with subprocess.Popen(["wine", "cmd"], stdin=subprocess.PIPE, cwd=os.sep, **quiet):
        # Or, if mutex cannot even start, each test would wait out its own time limit.
        with Windows(tmp_path_factory.mktemp("version")) as mutex:
            mutex.run("version")
        yield


@pytest.fixture
def workers():
    with contextlib.closing(Workers()) as listener:
        yield listener


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///Z:{tmp_path}/locks.db"


@pytest.fixture
def postgres_url(postgres, database):
    """With SCRAM and verified TLS."""
    query = f"sslmode=verify-full&sslrootcert={quote(dos(postgres.ca))}"
    return urlsplit(postgres.url(query))._replace(path=urlsplit(database).path).geturl()


@pytest.fixture
def windows(request, wine, tmp_path):
    """The command under Wine: on SQLite, or on the store that is its parameter."""
    store = getattr(request, "param", "sqlite")
    url = request.getfixturevalue("sqlite_url" if store == "sqlite" else "postgres_url")
    with Windows(tmp_path).use(url) as mutex:
        if store == "server":
            mutex.serve()
        yield mutex
