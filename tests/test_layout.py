"""mutex.py reads from top to bottom, and has a small public surface."""

import ast
import bisect
import itertools
import re
import tomllib

import mutex
from support.cli import ROOT, SCRIPT

SOURCE = SCRIPT.read_text()
TREE = ast.parse(SOURCE)
BANNERS = {
    SOURCE.count("\n", 0, match.start()): match[1]
    for match in re.finditer(r"(?m)^# =+\n# (.+)\n# =+$", SOURCE)
}


def section(node):
    return bisect.bisect(list(BANNERS), node.lineno)


def definitions():
    blocks = [node.body for node in TREE.body if isinstance(node, ast.If) and node.lineno > 100]
    for node in [*TREE.body, *itertools.chain(*blocks)]:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.Assign):
            yield from ((name.id, node) for name in getattr(node.targets[0], "elts", node.targets))


def test_the_docstring_lists_the_sections():
    assert re.findall(r"(?m)^    (\S+(?: refs)?)  ", ast.get_docstring(TREE)) == [*BANNERS.values()]


def test_each_section_uses_only_those_above_it():
    homes = {name: section(node) for name, node in definitions() if name.startswith("_")}
    assert len(set(homes.values())) == len(BANNERS)
    assert [
        (node.id, node.lineno)
        for node in ast.walk(TREE)
        if isinstance(node, ast.Name) and homes.get(node.id, 0) > section(node)
    ] == []


def test_everything_defined_is_used_or_public():
    used = {
        node.id
        for node in ast.walk(TREE)
        if isinstance(node, ast.Name) and type(node.ctx) is ast.Load
    }
    names = [name for name, _ in definitions() if not name.startswith("__")]
    assert len(names) == len(set(names))
    assert {name for name in names if not name.startswith("_")} == {*mutex.__all__, "main"}
    assert set(names) - used <= set(mutex.__all__)


def test_the_script_header_and_the_wheel_want_the_same():
    header = re.search(r"# /// script\n(.*?)# ///", SOURCE, re.DOTALL)[1]
    script = tomllib.loads(re.sub("(?m)^# ", "", header))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert script == {key: project[key] for key in ("requires-python", "dependencies")}
