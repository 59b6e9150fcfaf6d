"""The agent plugin's helper and installer."""

import json
import tomllib

import pytest

from support.cli import ROOT
from wine.rig import PYTHON, dos, write_launcher

PLUGIN = ROOT / "contrib/agent-plugin"
HELPER = PLUGIN / "skills/mutex/agent_lock.py"


@pytest.fixture
def helper(windows):
    windows.install()
    windows.command = ["wine", PYTHON, dos(HELPER)]
    windows.env.update(CLAUDE_CODE_SESSION_ID="one", CLAUDE_CONFIG_DIR=dos(windows.home))
    return windows


def test_a_lock_from_start_to_end(helper):
    assert helper.run("lock", "été", "--expiration=5m").stdout.startswith('Locked "été"')
    assert "ask the user" in helper.run("nudge").stdout
    assert helper.run("unlock", "été").stdout == 'Released "été".\n'


def test_preflight_allows_the_helper_under_each_name_of_python(helper):
    assert "Ready" in helper.run("preflight").stdout
    allowed = json.loads((helper.home / "settings.json").read_text())["permissions"]["allow"]
    assert allowed == [f'Bash({name} "Z:{HELPER}":*)' for name in ("python3", "python", "py -3")]


def test_a_mutex_exe_in_the_working_folder_is_not_run(helper):
    write_launcher(helper.folder / "mutex.exe", "open('ran', 'w')")
    assert "holds no locks" in helper.run("status").stdout
    assert not (helper.folder / "ran").exists()


def test_geminis_commands_need_neither_python3_nor_sh(windows):
    (windows.home / ".gemini").mkdir()
    windows.command = ["wine", PYTHON, dos(PLUGIN / "install_agents.py")]
    windows.run("--target", "gemini", env={"GEMINI_CLI_HOME": dos(windows.home)})
    prompt = tomllib.loads((windows.home / ".gemini/commands/mutex/lock.toml").read_text())[
        "prompt"
    ]
    assert f"!{{python Z:{windows.home}/.gemini/skills/mutex/agent_lock.py slash lock" in prompt
