"""worker.py PORT NAME: tells the test that it runs, and answers until the test hangs up."""

import ctypes
import os
import socket
import subprocess
import sys

port, name = sys.argv[1:]
kernel = ctypes.windll.kernel32


@ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
def on_ctrl_c(event):
    """The program ends as on Windows (Wine would exit 0). Its descendants are left to mutex."""
    if name not in ("child", "orphan"):
        kernel.ExitProcess(0xC000013A)
    return True


def start(name, flags=0):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen([sys.executable, __file__, port, name], creationflags=flags, **streams)


def serve():
    with socket.create_connection(("127.0.0.1", int(port))) as test:
        test.sendall(f"{name} {os.environ['MUTEX_FENCING_TOKEN']}\n".encode())
        while test.recv(1):
            test.sendall(b"!")


if name == "parent":
    start("orphan", subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP)
    sys.exit()
if name == "family":
    start("child")
    start("parent").wait()
kernel.SetConsoleCtrlHandler(on_ctrl_c, True)
serve()
