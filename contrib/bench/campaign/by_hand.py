"""What a person on call does to a holder: break, unlock and freeze."""

from __future__ import annotations

import signal
import time

from campaign.client import PATIENCE
from campaign.records import HOTFIX, Freeze
from campaign.scene import Scene
from campaign.seats import occupants
from campaign.stage import STORE_OF
from support.processes import until

LONG_FREEZE = 100  # seconds; within the clients' --max-wait, so that they stay in the queue
SHORT_FREEZE = 2


def _evict(scene: Scene, command: str, *options: str) -> None:
    client, visit = scene.client, scene.client.visit
    scene.landed = not client.gone.is_set()
    if scene.by_hand(command, client.lock_id, *options) is None:
        scene.landed = False
        return
    visit.evicted = time.monotonic()
    visit.lingered = str(visit.client) in occupants(str(scene.stage.folder), client.lock_id)


def break_lock(scene: Scene) -> None:
    """With no token, it breaks every reader."""
    which = scene.dice.choice(([], ["--token", scene.client.token]))
    _evict(scene, "break", "-r", "stuck", "-w", str(PATIENCE), *which)


def break_suspended(scene: Scene) -> None:
    scene.client.signal(signal.SIGSTOP)
    break_lock(scene)
    scene.client.signal(signal.SIGCONT)


def unlock(scene: Scene) -> None:
    _evict(scene, "unlock", "-o", scene.client.visit.owner, "--token", scene.client.token)


def unlock_killed(scene: Scene) -> None:
    """The program outlives its mutex by a moment, and the unlock must wait for that."""
    scene.client.signal(signal.SIGKILL)
    unlock(scene)


def freeze_ids(scene: Scene) -> None:
    """The victim finishes under a freeze, which then runs out or is thawed."""
    client, visit = scene.client, scene.client.visit
    one, every = (client.lock_id, (client.lock_id,)), (f"*-{visit.group}", scene.group_ids)
    pattern, ids = scene.dice.choice((one, every))
    seconds = scene.dice.choice((SHORT_FREEZE, LONG_FREEZE, None))
    expiry = ["-e", str(seconds)] if seconds else []
    # A freeze that failed in an outage could land after its thaw.
    with scene.stage.disruptions[STORE_OF[visit.route]]:
        asked = time.monotonic()
        frozen = scene.by_hand("freeze", pattern, "-r", "release", "--allow", HOTFIX, *expiry)
    marker = scene.by_hand("try-lock", f"marker{visit.client}", "-e", "1", "-q", "--print-token")
    client.dismiss()
    client.gone.wait(PATIENCE)
    scene.intrude()
    if seconds == SHORT_FREEZE:
        time.sleep(SHORT_FREEZE)
    else:
        scene.outage()
    ends = min(time.monotonic(), asked + (seconds or float("inf")))
    if seconds != SHORT_FREEZE:
        until(lambda: scene.by_hand("thaw", pattern) is not None)
    scene.landed = frozen is not None and marker is not None
    if frozen is not None and marker is not None:
        scene.freezes.append(Freeze(ids, int(marker.split()[-1]), ends))
