"""A long queue in PostgreSQL, with no process behind its places."""

from support.postgres import sql

QUEUE = "releasetools_mutex_queue"


def stand_in_line(url, lock_id, count):
    """Adds waiters who stay live for an hour, and never take their turn."""
    sql(
        url,
        f"""INSERT INTO {QUEUE} (attempt, ids, need, reason, channel, since, lapses_at)
        SELECT md5(random()::text), ARRAY[:id], 1, '', 'nobody', now, now + interval '1 hour'
        FROM generate_series(1, :count), timezone('UTC', now()) now""",
        id=lock_id,
        count=count,
    )


def clear_line(url):
    sql(url, f"DELETE FROM {QUEUE} WHERE channel = 'nobody'")
