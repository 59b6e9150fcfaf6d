"""Edits Claude Code's `permissions.allow`, leaving every other byte of the file alone."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path

from agent_identity import setting

# The preflight of release 1.0.0 added this.
TOO_WIDE = "Bash(mutex:*)"

# Only used on text that is known to parse, where punctuation can be skipped like white space.
FILLER = re.compile(r"[\s\ufeff:,]*")
value_at = json.JSONDecoder().raw_decode


def skip(text: str, position: int) -> int:
    filler = FILLER.match(text, position)
    return filler.end() if filler else position


def members(text: str, start: int) -> dict[str, int]:
    """Where each value begins, in the object that begins at start."""
    found = {}
    position = skip(text, start + 1)
    while text[position] != "}":
        key, position = value_at(text, position)
        found[key] = skip(text, position)
        position = skip(text, value_at(text, found[key])[1])
    return found


def append(text: str, start: int, items: list[str]) -> str:
    """Adds to the array or object that begins at start, indented like its first item."""
    existing, end = value_at(text, start)
    last = len(text[: end - 1].rstrip())
    comma = "," + (text[start + 1 : skip(text, start + 1)] or " ")
    return text[:last] + (comma if existing else "") + comma.join(items) + text[last:]


def remove(text: str, start: int, unwanted: str) -> str:
    """Takes an item out of the array that begins at start, with a comma beside it."""
    previous_end, position = None, skip(text, start + 1)
    while text[position] != "]":
        item, end = value_at(text, position)
        following = skip(text, end)
        if item == unwanted:
            cut = (previous_end, end) if previous_end else (position, following)
            return remove(text[: cut[0]] + text[cut[1] :], start, unwanted)
        previous_end, position = end, following
    return text


def with_allow_list(text: str) -> tuple[str, int]:
    """The settings with that list, and where it begins. Raises ValueError for any other text."""
    json.loads(text.removeprefix("\ufeff"))
    start = skip(text, 0)
    for key, empty in (("permissions", "{}"), ("allow", "[]")):
        if text[start] != "{":
            raise ValueError(f'"{key}" belongs in an object')
        if key not in members(text, start):
            text = append(text, start, [f'"{key}": {empty}'])
        start = members(text, start)[key]
    if text[start] != "[":
        raise ValueError('"permissions.allow" is not a list')
    return text, start


def rewrite(settings: Path, text: str) -> None:
    draft = settings.with_name(f"{settings.name}.{os.getpid()}")
    settings.parent.mkdir(parents=True, exist_ok=True)
    draft.touch(0o600)
    draft.write_bytes(text.encode())
    if settings.exists():
        shutil.copymode(settings, draft)
    draft.replace(settings)


def allow(rules: list[str]) -> str:
    """Returns what happened, in words."""
    folder = Path(setting("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    # Resolved, so that a link into a dotfiles repository stays a link.
    settings = Path(os.path.realpath(folder / "settings.json"))
    try:
        before = settings.read_bytes().decode() if settings.exists() else ""
        text, start = with_allow_list(before if before.strip() else "{}\n")
        present = value_at(text, start)[0]
        if missing := [rule for rule in rules if rule not in present]:
            text = append(text, start, [json.dumps(rule) for rule in missing])
        if (text := remove(text, start, TOO_WIDE)) != before:
            rewrite(settings, text)
    except (OSError, ValueError) as error:
        return f"Left {settings} untouched ({error}). Mend it and run preflight again."
    if missing:
        report = f"Added {' and '.join(missing)} to permissions.allow in {settings}."
    else:
        report = f"{settings} already allows {' and '.join(rules)}."
    if TOO_WIDE in present:
        report += f"\nRemoved {TOO_WIDE}, which let `mutex lock ID -- PROGRAM` run unprompted."
    return report
