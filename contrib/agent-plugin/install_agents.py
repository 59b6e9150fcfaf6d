"""Installs the mutex skill for Gemini CLI, Hermes and Antigravity, where they are present."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

PLUGIN = Path(__file__).resolve().parent
# Claude Code and Codex have marketplaces, which bring the hook too; a copy would double the skill.
BY_DEFAULT = ["gemini", "hermes", "antigravity"]
ON_REQUEST = ["claude", "codex"]

CLAUDE_HELPER = 'sh "${CLAUDE_PLUGIN_ROOT}/skills/mutex/agent_lock.sh"'
CLAUDE_SHELL = re.compile(r"^!`(?P<plain>.*)`$|^```!\n(?P<typed>.*) --stdin <<[^`]*```$", re.M)


def folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def home_of(agent: str) -> Path:
    user = Path.home()
    return {
        "gemini": folder("GEMINI_CLI_HOME", user) / ".gemini",
        "hermes": folder("HERMES_HOME", user / ".hermes"),
        "antigravity": user / ".gemini" / "config",
        "claude": folder("CLAUDE_CONFIG_DIR", user / ".claude"),
        "codex": folder("CODEX_HOME", user / ".codex"),
    }[agent]


def is_present(agent: str) -> bool:
    home = home_of(agent)
    # Antigravity's editor and command line each have a folder of their own, beside the shared one.
    return home.is_dir() or (agent == "antigravity" and any(home.parent.glob("antigravity*")))


def python() -> str:
    """On Windows, Gemini's shell is PowerShell, and python3 is often the Microsoft Store's stub."""
    if sys.platform == "win32":
        return "py -3" if shutil.which("py") else "python"
    return "python3"


def gemini_command(claude_command: str, helper: Path) -> str:
    _, front_matter, body = claude_command.split("---\n", 2)
    fields = dict(line.split(": ", 1) for line in front_matter.splitlines())

    def gemini_shell(found: re.Match[str]) -> str:
        # Gemini quotes {{args}} as one shell word, or as nothing at all when it is empty.
        command = found["plain"] or found["typed"] + " --text={{args}}"
        command = command.replace(CLAUDE_HELPER, f"{python()} {shlex.quote(helper.as_posix())}")
        # Gemini appends that remark to the output of a command that succeeded.
        return "!{" + command + '}\n\n"Terminated by signal 0" only means that it has finished.'

    table = {"description": fields["description"], "prompt": CLAUDE_SHELL.sub(gemini_shell, body)}
    # A JSON string is a TOML string too, as long as it has no surrogate escapes.
    return "".join(
        f"{key} = {json.dumps(text.strip(), ensure_ascii=False)}\n" for key, text in table.items()
    )


def files_for(agent: str) -> dict[Path, bytes]:
    home = home_of(agent)
    skill = home / ("skills/devops/mutex" if agent == "hermes" else "skills/mutex")
    sources = sorted(path for path in (PLUGIN / "skills/mutex").iterdir() if path.is_file())
    files = {skill / source.name: source.read_bytes() for source in sources}
    if agent == "gemini":
        for source in sorted(PLUGIN.glob("commands/*.md")):
            command = gemini_command(source.read_text("utf-8"), skill / "agent_lock.py")
            files[home / "commands/mutex" / f"{source.stem}.toml"] = command.encode()
    return files


def install(agent: str, check: bool) -> bool:
    """Returns whether the agent's files are now current."""
    stale = {
        path: content
        for path, content in files_for(agent).items()
        if not path.exists() or path.read_bytes() != content
    }
    if not stale:
        print(f"{agent}: up to date in {home_of(agent)}")
    for path, content in stale.items():
        if check:
            print(f"{agent}: {'out of date' if path.exists() else 'missing'}: {path}")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(f"{agent}: wrote {path}")
    return not (check and stale)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--target",
        choices=BY_DEFAULT + ON_REQUEST,
        help="this agent only; claude and codex get the skill without commands or reminders",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; report what is missing or out of date, and exit 1 if anything is",
    )
    options = parser.parse_args()
    succeeded = True
    for agent in [options.target] if options.target else BY_DEFAULT:
        try:
            if is_present(agent):
                succeeded &= install(agent, options.check)
            else:
                print(f"{agent}: skipped: there is no {home_of(agent)}; start the agent once first")
                succeeded &= not options.target
        except OSError as error:
            print(f"{agent}: {error.filename}: {error.strerror}", file=sys.stderr)
            succeeded = False
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
