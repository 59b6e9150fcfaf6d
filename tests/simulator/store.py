"""A store in memory that decides everything by the functions of Rules."""

import mutex


class MemoryStore(mutex._Store):
    """`clock` gives the store's instant, and `notify` is called with each attempt that is woken.

    If `terse`, it says as little as PostgreSQL does after a plain take or release.
    """

    def __init__(self, clock, notify, terse=False):
        super().__init__("memory")
        self._clock, self._notify, self._terse = clock, notify, terse
        self._locks = {}  # by id
        self._waiters = {}  # by attempt, in the order in which they are served
        self._freezes = {}  # by key
        self._history = {}  # by id and `created`: the lock, its wait, and how and when it ended
        self._token = 0

    def _state(self, ids, waiters=()):
        now, locks = self._clock(), ()
        for lock_id in ids:
            locks += self._locks.get(lock_id, ())
        freezes = tuple([it for it in self._freezes.values() if it.expires > now])
        return mutex._State(ids, now, locks, waiters, 0, freezes)

    def _whole(self, ids):
        wanted = set(ids)
        waiters = [it for it in self._waiters.values() if not wanted.isdisjoint(it.ids)]
        return self._state(ids, tuple(waiters))

    def _front(self, ids, request=None):
        """The first len(ids) live waiters of each id, the caller, and a count."""
        state, room = self._state(ids), dict.fromkeys(ids, len(ids))
        if not self._waiters:
            return state
        for lock_id in ids if state.freezes else ():
            room[lock_id] += mutex._MAX_COUNTED * bool(mutex._freeze_on(state, lock_id, None))
        own, shared = (request.attempt, request.shared) if request else (None, False)
        now, front, live, ahead = state.now, [], 0, 0
        for waiter in self._waiters.values():
            shown = waiter.attempt == own
            if shown:
                ahead = live
            if waiter.need and waiter.lapses > now and not room.keys().isdisjoint(waiter.ids):
                live += 1
                for lock_id in () if shared and waiter.shared else waiter.ids:
                    if room.get(lock_id):
                        room[lock_id] -= 1
                        shown = True
            if shown:
                front.append(waiter)
        return mutex._State(ids, now, state.locks, tuple(front), 0, state.freezes, ahead)

    def _put(self, lock):
        locks = self._locks[lock.id]
        self._locks[lock.id] = tuple([lock if it.created == lock.created else it for it in locks])
        self._history[lock.id][lock.created][0] = lock

    def _grant(self, plan, state):
        request, now = plan.request, state.now
        self._token += 1
        self._waiters.pop(request.attempt, None)
        for lock_id in plan.ids:
            history = self._history.setdefault(lock_id, {})
            created = max(now, next(reversed(history), 0) + 1)
            expires = mutex._expiry(now, request.lease)
            lock = mutex._granted(request, lock_id, created, expires, self._token)
            others = self._locks.get(lock_id, ())
            if not any(it.expires > now for it in others):
                others = ()
            if request.shared:
                lock = lock._replace(cover=others[0].cover if others else created)
            self._locks[lock_id] = (*others, lock)
            history[created] = [lock, plan.waited, None, None]
            yield lock

    def _enqueue(self, request):
        if earlier := self._waiters.get(request.attempt):
            waiter = mutex._requeued(self._state(()), request, earlier)
        else:
            waiter = mutex._as_waiter(request, self._clock())
        self._waiters[request.attempt] = waiter
        if request.priority and not earlier:
            self._waiters = dict(sorted(self._waiters.items(), key=lambda it: -it[1].priority))

    def _forget_waiters(self):
        limit = mutex._expiry(self._clock(), -mutex._WAITER_MEMORY)
        for attempt in [it.attempt for it in self._waiters.values() if it.lapses < limit]:
            del self._waiters[attempt]

    def _wake_first(self, ids):
        self.wake(sorted(mutex._first_in_line(self._whole(ids))))

    def look(self, ids, detailed):
        return mutex._Reply(self._whole(ids) if detailed else self._front(ids))

    def take(self, plan):
        request = plan.request
        state = self._whole(request.ids)
        taken = tuple(self._grant(plan, state)) if mutex._may_take(state, plan) else ()
        if taken and not plan.waited:
            self._forget_waiters()
        if plan.or_queue and not taken:
            self._enqueue(request)
        if self._terse and taken and not (request.ids[1:] or request.shared):
            return mutex._Reply(mutex._State(request.ids, state.now, taken), taken)
        return mutex._Reply(self._front(request.ids, request), taken)

    def extend(self, locks, renewal):
        ids = mutex._ids_of(locks)
        renewed = mutex._renewed(self._state(ids), locks, renewal)
        for lock in renewed:
            self._put(lock)
        return mutex._Reply(self._front(ids), tuple([it for it in renewed if not it.ending]))

    def revoke(self, locks, ending):
        ids = mutex._ids_of(locks)
        revoked = mutex._revoked(self._state(ids), locks, ending)
        for lock in revoked:
            self._put(lock)
            for work in lock.work or ():
                self._notify(work.attempt)
        return mutex._Reply(self._front(ids), revoked)

    def drop(self, locks, ending):
        ids = mutex._ids_of(locks)
        state = self._state(ids)
        dropped = mutex._removable(state, locks, ending)
        for lock in dropped:
            self._locks[lock.id] = tuple([it for it in self._locks[lock.id] if it is not lock])
            if lock.expires > state.now:
                cause = lock.ending or ending._replace(if_idle=False)
                self._history[lock.id][lock.created][2:] = cause, state.now
        self._wake_first(ids)
        if (
            self._terse
            and dropped
            and ending.how == "released"
            and not (locks[1:] or locks[0].cover)
        ):
            return mutex._Reply(mutex._State(ids, state.now), dropped)
        return mutex._Reply(self._front(ids), dropped)

    def queue(self, request):
        self._enqueue(request)
        if request.rank is not None:
            for waiter in mutex._superseded(self._whole(request.ids)):
                self._waiters[waiter.attempt] = waiter
                self._notify(waiter.attempt)
        return mutex._Reply(self._front(request.ids, request))

    def leave(self, request, gave_up):
        self._waiters.pop(request.attempt, None)
        self._wake_first(request.ids)
        return mutex._Reply(self._front(request.ids))

    def wake(self, attempts):
        for attempt in attempts:
            if attempt in self._waiters:
                self._notify(attempt)

    def listing(self, owner, expired_only):
        waiters = () if expired_only else tuple(self._waiters.values())
        state = self._state(tuple(self._locks), waiters)._replace(ids=())
        return mutex._Reply(mutex._listed(state, owner, expired_only))

    def history(self, query):
        """Of one id, which is all that the operations on locks ask for."""
        now, entries = self._clock(), []
        for lock, waited, cause, ended in reversed(self._history.get(query.id, {}).values()):
            if query.before and lock.created >= query.before[1]:
                continue
            how = cause and mutex._stored_ending(cause)
            if not cause and lock.expires <= now:
                how, ended = "expired", lock.expires
            by_hand = cause if cause and cause.by else lock.ending
            origin = (lock.id, lock.token, lock.owner, lock.reason, lock.host, lock.url)
            entries.append(
                mutex._Entry(
                    *origin, lock.created, waited, ended, how, lock.shared, lock.caller, by_hand
                )
            )
            if len(entries) == query.limit:
                break
        return tuple(entries)

    def _end_freezes(self, pattern, by, is_repeat=False):
        now, ended = self._clock(), []
        for key, freeze in self._freezes.items():
            if freeze.pattern == pattern and freeze.expires > now and not is_repeat:
                self._freezes[key] = freeze._replace(expires=now, thawed_by=by)
                ended.append(self._freezes[key])
        for attempt, waiter in self._waiters.items():
            if waiter.wants and not waiter.rival:
                self._waiters[attempt] = waiter._replace(ids=waiter.wants[0], need=waiter.wants[1])
            if waiter.wants or any(mutex._matches(pattern, each) for each in waiter.ids):
                self._notify(attempt)
        return tuple(ended)

    def freeze(self, freeze, lease):
        now = self._clock()
        new = freeze._replace(created=now, expires=mutex._expiry(now, lease))
        replaced = self._end_freezes(new.pattern, new.by, new.key in self._freezes)
        return (self._freezes.setdefault(new.key, new), *replaced)

    def thaw(self, pattern, by):
        return self._end_freezes(pattern, by)

    def freezes(self, since):
        start = mutex._expiry(self._clock(), -since)
        return tuple(it for it in reversed(self._freezes.values()) if it.expires > start)
