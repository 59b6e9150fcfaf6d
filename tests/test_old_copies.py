"""Release 1.0.0 and today's file on one store: neither can tell which the other is."""

import subprocess

import pytest

from support.cli import ROOT
from support.old import old_copy, old_script, released_file


def test_the_old_copy_is_the_released_file(cli):
    assert old_copy(cli).run("version").stdout == "1.0.0\n"
    traced = old_copy(cli).run("version", env={"PYTHONVERBOSE": "1"}).stderr
    assert str(old_script()) in traced and str(ROOT / "mutex.py") not in traced


def test_a_shallow_clone_is_told_to_fetch_the_history(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        released_file("mutex.py", tmp_path)
