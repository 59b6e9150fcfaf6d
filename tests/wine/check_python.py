"""The Python library."""

from wine.rig import each_store

BLOCKS = """
import asyncio, sys, mutex

async def wait_in_a_loop():
    async with mutex.lock("x") as held:
        print("async", held.token)

with mutex.lock("x") as held:
    print(sys.platform, held.token)
    with mutex.Client() as client:
        print("held", client.status("x").held)
    try:
        mutex.lock("x", max_wait=0).acquire()
    except mutex.NotAcquired as refusal:
        print("refused", refusal.holder.token)
asyncio.run(wait_in_a_loop())
"""

LOSS = """
import mutex, threading

lost = threading.Event()
try:
    with mutex.lock("x", on_lost=lambda *_: lost.set()) as held:
        print("holding", flush=True)
        lost.wait()
except mutex.LockLost as loss:
    print("lost:", loss)
"""


@each_store
def test_blocks(windows):
    script = windows.python(BLOCKS)
    assert script.wait() == 0
    assert script.stdout.splitlines() == ["win32 1", "held True", "refused 1", "async 2"]
    windows.run("status", "x", code=4)


def test_a_block_hears_of_a_break(windows):
    script = windows.python(LOSS).said("holding")
    windows.run("break", "x", "-r", "it hangs")
    assert script.wait() == 0
    assert "it hangs" in script.stdout.partition("lost:")[2]
