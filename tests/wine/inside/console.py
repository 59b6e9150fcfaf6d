"""console.py COMMAND...: runs it on a console of its own, and prints its exit status.

A line of input presses Ctrl-C there.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading

kernel = ctypes.windll.kernel32
outputs = {"stdout": sys.stdout, "stderr": sys.stderr}

if sys.argv[1] != "--inside":
    again = [sys.executable, __file__, "--inside", *sys.argv[1:]]
    flags = subprocess.CREATE_NO_WINDOW
    sys.exit(subprocess.call(again, creationflags=flags, stdin=sys.stdin, **outputs))


def keyboard():
    for _ in sys.stdin:
        kernel.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
    command.kill()  # the test is over


kernel.SetConsoleCtrlHandler(None, False)  # in case we were started with Ctrl-C ignored
signal.signal(signal.SIGINT, lambda *_: None)
command = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL, **outputs)
threading.Thread(target=keyboard, daemon=True).start()
print(f"\n{command.wait():#x}", flush=True)
os._exit(0)
