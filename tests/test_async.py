"""`async with`: the loop goes on meanwhile, and a cancelled wait leaves nothing behind."""

import asyncio
import threading

import pytest

import mutex
from support.crowd import stand_in_line
from support.proxy import Proxy

on_each_engine = pytest.mark.parametrize("queued", ["sqlite", "postgres", "server"], indirect=True)


def run(coroutine):
    """Unlike asyncio.run, it does not hang on a task that will not be cancelled."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    loop.run_until_complete(asyncio.wait([task], timeout=60))
    loop.close()
    return task.result()


async def soon(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def hold(lock):
    async with lock:
        await asyncio.Event().wait()


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_each_engine
def test_tasks_of_one_loop_take_turns(client):
    steps = []

    async def work(lock):
        async with lock("deploy", max_wait="forever") as held:
            steps.append(held.token)
            await asyncio.sleep(0.01)
            steps.append(held.token)

    async def main():
        await asyncio.gather(*map(work, [mutex.lock, client.lock] * 3))

    run(main())
    assert steps == sorted(steps) and len(set(steps)) == 6
    assert not client.status("deploy").held


@on_each_engine
def test_a_cancelled_wait_leaves_the_queue(client):
    async def main():
        waiting = asyncio.create_task(hold(client.lock("deploy", max_wait="forever")))
        await soon(lambda: client.status("deploy").waiters)
        await cancel(waiting)

    with client.lock("deploy"):
        run(main())
        assert client.status("deploy").waiters == ()
    assert (client.history().count, client.stats().totals.gave_up) == (1, 1)


@pytest.mark.parametrize("queued", ["postgres", "server"], indirect=True)
def test_a_wait_far_back_in_a_long_queue_can_be_cancelled(client, database):
    async def main():
        waiting = asyncio.create_task(hold(client.lock("deploy", max_wait=90)))
        await soon(lambda: len(client.status("deploy").waiters) == 101)
        await asyncio.sleep(1)  # long enough to be asleep; the test holds if it is not
        await cancel(waiting)

    with client.lock("deploy"):
        stand_in_line(database, "deploy", 100)
        run(main())
        assert len(client.status("deploy").waiters) == 100


def test_a_task_that_is_cancelled_while_it_holds_releases(here):
    async def main():
        holding = asyncio.create_task(hold(here.lock("deploy")))
        await soon(lambda: here.status("deploy").held)
        await cancel(holding)

    run(main())
    assert [entry.ending for entry in here.history().entries] == ["released"]


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("statement", [b"nextval", b"DELETE FROM releasetools_mutex l"])
def test_the_loop_runs_while_the_store_stalls_and_a_cancel_then_strands_nothing(
    cli, postgres, statement, times
):
    stalled, go_on = threading.Event(), threading.Event()
    lock_id = cli.folder.name

    async def use(client):
        async with client.lock(lock_id):
            pass

    async def main(client):
        task = asyncio.create_task(use(client))
        await soon(stalled.is_set)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0.01)
        go_on.set()
        await asyncio.wait([task])
        assert task.cancelled()
        await soon(lambda: [it.ending for it in client.history(lock_id).entries] == ["released"])

    with (
        cli.in_this_process(),
        Proxy(postgres.port) as proxy,
        mutex.Client(proxy.url(postgres.url(""))) as client,
    ):
        client.status(lock_id)
        proxy.before(statement, lambda: (stalled.set(), go_on.wait()))
        run(main(client))


def test_waiters_do_not_use_up_the_loops_executor(here):
    async def main():
        tasks = [asyncio.create_task(hold(here.lock("deploy"))) for _ in range(36)]
        while len((await asyncio.to_thread(here.status, "deploy")).waiters) < len(tasks):
            await asyncio.sleep(0.1)
        await asyncio.gather(*map(cancel, tasks))

    with here.lock("deploy"):
        run(main())
        assert here.status("deploy").waiters == ()


def test_a_refusal_a_loss_and_the_blocks_own_exception(here):
    async def lose(then):
        async with here.lock("deploy") as held:
            with pytest.raises(mutex.NotAcquired):
                await hold(here.lock("deploy", max_wait=0))
            here.break_lock("deploy", "enough", max_wait=0)
            await soon(lambda: held.lost)
            then()

    with pytest.raises(mutex.LockLost, match="enough"):
        run(lose(lambda: None))
    with pytest.raises(ZeroDivisionError):
        run(lose(lambda: 1 / 0))


def test_a_task_inherits_from_the_block_around_it_and_not_from_another_task(here):
    async def inherits():
        async with here.lock("deploy", inherit=True, max_wait=0) as held:
            return held.token

    async def main():
        async with here.lock("deploy") as outer:
            assert await asyncio.create_task(inherits()) == outer.token
        sibling = asyncio.create_task(hold(here.lock("deploy")))
        await soon(lambda: here.status("deploy").held)
        with pytest.raises(mutex.NotAcquired):
            await inherits()
        await cancel(sibling)

    run(main())
