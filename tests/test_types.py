"""mypy on a user's script, with nothing but the installed wheel."""

import re
import subprocess
import sys

from support.cli import ROOT, SCRIPT, clean_env

USERS_SCRIPT = """
from datetime import timedelta
import mutex

async def deploy(client: mutex.Client) -> int:
    async with client.lock("a", max_wait=timedelta(minutes=5), on_lost=print) as held:
        return held.token

def reason(client: mutex.Client) -> str:
    try:
        with mutex.lock("a", expiration="15m", shared=True):
            return client.list().locks[0].reason
    except mutex.NotAcquired as refusal:
        return refusal.holder.reason  # union-attr

with mutex.Client(local=True) as client:
    longest: float = client.stats().locks[0].waiting.max_seconds
    held: str = client.status("a").held  # assignment
    client.lock("a", priority="high")  # arg-type
    client.history().entries[0].createdAt  # attr-defined
"""


def test_mypy_finds_just_the_mistakes_in_a_users_script(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", ROOT]
    subprocess.run(install, check=True)
    [installed] = tmp_path.glob("venv/lib/*/site-packages/mutex.py")
    assert installed.read_bytes() == SCRIPT.read_bytes()

    (tmp_path / "script.py").write_text(USERS_SCRIPT)
    env = clean_env(tmp_path)
    del env["PYTHONPATH"]
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "script.py"]
    report = subprocess.run(mypy, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    lines = enumerate(USERS_SCRIPT.split("\n"), 1)
    marked = [(str(number), line.partition("# ")[2]) for number, line in lines if "#" in line]
    assert re.findall(r":(\d+): error: .*\[(.*)\]", report) == marked, report
