"""How those who hold a lock leave their records, and notice each other.

A program and its descendants share a flock on a file of their own, their seat, in the folder of
each of their locks. The kernel keeps that until the last of them has died, so whoever comes next
notices any overlap, however brief, even with one that is killed without a last word.
"""

from __future__ import annotations

import fcntl
import os


def record(folder: str, client: object, instant: float, *event: object) -> None:
    journal = os.open(f"{folder}/journal", os.O_WRONLY | os.O_APPEND)
    os.write(journal, " ".join(map(str, (client, instant, *event))).encode() + b"\n")
    os.close(journal)


def occupy(folder: str, client: str, ids: list[str]) -> int:
    seat = os.open(f"{folder}/seats/{client}", os.O_RDWR | os.O_CREAT)
    fcntl.flock(seat, fcntl.LOCK_EX)
    for lock_id in ids:
        os.makedirs(f"{folder}/seats/{lock_id}", exist_ok=True)
        os.link(f"{folder}/seats/{client}", f"{folder}/seats/{lock_id}/{client}")
    return seat


def occupants(folder: str, lock_id: str) -> list[str]:
    """The clients whose programs are alive under this lock. Clears the seats of the dead."""
    room, alive = f"{folder}/seats/{lock_id}", []
    for client in os.listdir(room) if os.path.isdir(room) else ():
        try:
            with open(f"{room}/{client}", "rb") as seat:
                fcntl.flock(seat, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(f"{room}/{client}")
        except BlockingIOError:
            alive.append(client)
        except FileNotFoundError:
            pass
    return alive


def neighbours(folder: str, client: str, ids: list[str]) -> list[tuple[str, str]]:
    """(lock, client) for every other program that is alive under one of these locks."""
    return [(each, other) for each in ids for other in occupants(folder, each) if other != client]
