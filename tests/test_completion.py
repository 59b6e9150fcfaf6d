"""`mutex completion`, tried by pressing Tab in each real shell, and the examples in the help."""

import contextlib
import os
import re
import select
import shlex
import subprocess

import pytest

import mutex
from support.processes import until

# Each loads the script as the docs say, and shows the line so far on Ctrl-T.
SHELLS = {
    "bash": (
        ["bash", "--norc", "-i"],
        """source <(mutex completion bash)
        bind -x '"\\C-t": printf "\\74\\74%s\\76\\76\\n" "$READLINE_LINE"; READLINE_LINE='""",
    ),
    "zsh": (
        ["zsh", "-f", "-i"],
        """source <(mutex completion zsh); unsetopt auto_list; bindkey -e
        show() { printf '\\74\\74%s\\76\\76\\n' "$BUFFER"; BUFFER=; }
        zle -N show; bindkey ^T show""",
    ),
    "fish": (
        ["fish", "--no-config", "-i"],
        """mutex completion fish | source; set fish_autosuggestion_enabled 0
        bind \\ct 'printf "\\74\\74%s\\76\\76\\n" (commandline); commandline ""'""",
    ),
}
COMPLETED = {
    "mutex try": "mutex try-lock",
    "mutex --local stati": "mutex --local stati",
    "mutex --local statu": "mutex --local status",
    "mutex -o alice fre": "mutex -o alice freeze",
    "mutex lock deploy --sup": "mutex lock deploy --supersede",
    "mutex lock deploy --owner=alice --sha": "mutex lock deploy --owner=alice --shared",
    "mutex -o team:alice lock --sha": "mutex -o team:alice lock --shared",
    "mutex status deploy --supe": "mutex status deploy --supe",
    "mutex lock deploy --on-lost w": "mutex lock deploy --on-lost warn",
    "mutex server sto": "mutex server stop",
    "mutex completion z": "mutex completion zsh",
    "mutex help tha": "mutex help thaw",
    "mutex stats --html repo": "mutex stats --html report.html",
    "mutex lock deploy -- cat repo": "mutex lock deploy -- cat report.html",
    "mutex lock deploy -- true --supe": "mutex lock deploy -- true --supe",
}


@contextlib.contextmanager
def keyboard(cli, argv):
    """Gives a function that types, and returns the next text that is shown in << and >>."""
    launcher = cli.home / "mutex"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(cli.command)} "$@"\n')
    launcher.chmod(0o755)
    master, slave = os.openpty()
    env = {
        **cli.env,
        "PATH": f"{cli.home}:{cli.env['PATH']}",
        "TERM": "dumb",
        "INPUTRC": os.devnull,
    }
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    shell = subprocess.Popen(["setsid", "--ctty", *argv], env=env, cwd=cli.folder, **streams)

    def press(keys):
        screen = bytearray()

        def shown():
            while select.select([master], [], [], 0)[0]:
                screen.extend(os.read(master, 4096))
            return re.search(b"<<(.*?)>>", screen)

        os.write(master, keys.encode())
        return until(shown)[1].decode()

    try:
        yield press
    finally:
        shell.kill()
        shell.wait()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_a_real_shell(cli, shell):
    argv, set_up = SHELLS[shell]
    (cli.folder / "report.html").touch()
    (cli.folder / "set-up").write_text(f"{set_up}\nprintf '<<ready>>'\n")
    with keyboard(cli, argv) as press:
        assert press("source ./set-up\n") == "ready"
        assert {typed: press(f"{typed}\t\x14").strip() for typed in COMPLETED} == COMPLETED


OFFERS = {
    "bash": """source ./script; for line; do
        COMP_WORDS=($line) COMPREPLY=(); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _mutex; echo "${COMPREPLY[*]}"; done""",
    "fish": """source ./script; for line in $argv[2..]
        echo (complete -C $line | string replace -r '\\t.*' ''); end""",
}


@pytest.mark.parametrize("shell", OFFERS)
def test_each_command_is_offered_the_options_that_its_help_lists(cli, shell):
    (cli.folder / "script").write_text(cli.run("completion", shell).stdout)
    lines = [f"mutex {command} --" for command in mutex._COMMANDS]
    argv = [shell, "-c", OFFERS[shell], shell, *lines]
    offers = subprocess.check_output(argv, cwd=cli.folder, env=cli.env, text=True).splitlines()
    assert len(offers) == len(lines)
    for command, offered in zip(mutex._COMMANDS, offers):
        options = cli.run("help", command).stdout.partition("Options:")[2]
        assert set(offered.split()) == set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", options))


def test_the_help_of_each_command_has_examples_that_parse(cli):
    for command in mutex._COMMANDS:
        examples = re.findall(r"(?m)^  mutex (.*?)(?: [|>] .*)?$", cli.run("help", command).stdout)
        assert examples, command
        for own, _, program in (example.partition(" -- ") for example in examples):
            assert mutex._Arguments(shlex.split(own), shlex.split(program)).command == command


def test_another_shell_is_refused(cli):
    assert "bash, zsh and fish" in cli.run("completion", "csh", code=2).stderr
