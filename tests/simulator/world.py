"""Virtual time, and processes that take turns in it."""

import heapq
import itertools
import math

import greenlet

import mutex

EPOCH = 1_700_000_000_000


class World:
    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.events, self._order = [], itertools.count()
        self.hub = greenlet.getcurrent()
        self.processes = {}  # those that are alive; a set would have no fixed order

    def instant(self, when=None):
        """What the store's clock shows, now or at another time."""
        return EPOCH + int((self.now if when is None else when) * 1000)

    def at(self, when, action, *arguments):
        heapq.heappush(self.events, (when, next(self._order), action, arguments))

    def run(self, is_over, seconds=math.inf):
        """Until it `is_over`, or nothing is left to happen in that many seconds."""
        events, end = self.events, self.now + seconds
        while events and events[0][0] <= end and not is_over():
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)

    def close(self):
        for process in list(self.processes):
            process.kill()


class Process(mutex._Clock):
    """It is also the clock that the product is given."""

    def __init__(self, world, body, on_exit):
        self.world, self._body, self._on_exit = world, body, on_exit
        self.alive = True
        self.troubled = False  # a fault has touched it, so it is promised safety and no more
        self.interruptible = False
        self._interrupted = False
        self._frozen_until = 0.0
        self._nap = 0  # counts sleeps, so that the alarm of an earlier one is ignored
        self._greenlet = greenlet.greenlet(self._live, world.hub)
        world.processes[self] = None
        world.at(world.now, self._resume, 0)

    def now(self):
        return self.world.now

    def random(self):
        return self.world.random.random()

    def sleep(self, seconds):
        if not self.alive:  # the product's handlers get no further than a real kill would let them
            raise greenlet.GreenletExit
        world = self.world
        self._nap += 1
        world.at(world.now + seconds, self._resume, self._nap)
        world.hub.switch()
        if self._interrupted and self.interruptible:
            self._interrupted = False
            raise mutex._Interrupted(15)

    def park(self):
        """Sleeps until it is woken."""
        self._nap += 1
        self.world.hub.switch()

    def wake(self):
        """Cuts its sleep short."""
        self.world.at(self.world.now, self._resume, self._nap)

    def freeze(self, seconds):
        self.troubled, self._frozen_until = True, self.world.now + seconds

    def interrupt(self):
        """A signal, which ends a wait."""
        if self.interruptible:
            self.troubled = self._interrupted = True
            self.wake()

    def kill(self):
        if self.alive:
            self.troubled = True
            self._exit()
            if self._greenlet is greenlet.getcurrent():
                raise greenlet.GreenletExit
            self._greenlet.parent = greenlet.getcurrent()
            self._greenlet.throw()

    def _resume(self, nap):
        if self.alive and nap == self._nap:
            if self._frozen_until > self.world.now:
                self.world.at(self._frozen_until, self._resume, nap)
            else:
                self._greenlet.switch()

    def _live(self):
        self._body()
        self._exit()

    def _exit(self):
        if self.alive:
            self.alive = False
            del self.world.processes[self]
            self._on_exit()
