"""A real primary and its streaming standby, which can fail over again and again."""

import contextlib
import shutil

from support.postgres import PASSWORD, Postgres, service_folder, sql
from support.processes import free_port, until


class Twin(Postgres):
    """A second node, with the first one's programs and certificates, and no data yet."""

    def __init__(self, first):
        self.programs, self.ca = first.programs, first.ca
        self.folder, self.port = service_folder(), free_port()


class Pair:
    """`nodes` keep their ports for good, while `primary` and `standby` swap at each promotion.

    One whole failover is `fail_over()`. Its steps can also be taken one by one.
    """

    def __init__(self, synchronous=True, settings="", programs=None):
        self._synchronous = synchronous
        # Neither node outlives this machine's memory, so the disk need not be waited for.
        self.primary = Postgres(programs, f"fsync = off\nwal_keep_size = 64MB\n{settings}")
        self.standby = Twin(self.primary)
        self.nodes = (self.primary, self.standby)

    def url(self, query="", nodes=None):
        """Names both nodes, or those given, in that order. query=None is verified TLS."""
        hosts = ",".join(f"localhost:{node.port}" for node in nodes or self.nodes)
        return self.primary.url(query).replace(f"localhost:{self.primary.port}", hosts)

    def on_primary(self, statement):
        return sql(self.primary.url(""), statement)

    def configure(self, name, value):
        """Changes a setting of the primary, at once."""
        self.on_primary(f"ALTER SYSTEM SET {name} = '{value}'")
        self.on_primary("SELECT pg_reload_conf()")
        until(lambda: self.on_primary(f"SHOW {name}") == [[value]])

    def set_synchronous(self, synchronous):
        """Whether commits wait for the standby. They do so also while it is down."""
        self.configure("synchronous_standby_names", "*" if synchronous else "")

    def rebuild_standby(self):
        """Makes the other node a fresh copy of the primary, and waits until it streams."""
        node = self.standby
        node.crash()
        shutil.rmtree(node.folder / "data", ignore_errors=True)
        source = f"host=127.0.0.1 port={self.primary.port} user=admin password={PASSWORD}"
        node._run(node.programs / "pg_basebackup", "-d", f"{source} sslmode=disable", "-D", "data",
                  "-R", "-N", "-c", "fast", "--no-manifest")  # fmt: skip
        with open(node.folder / "data/postgresql.conf", "a") as config:
            config.write(f"\nport = {node.port}\nunix_socket_directories = '{node.folder}'\n")
        self.set_synchronous(self._synchronous)
        self.start_standby()

    def start_standby(self):
        self.standby.start()
        streaming = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'"
        until(lambda: self.on_primary(streaming))

    def stop_standby(self):
        self.catch_up()
        self.standby.crash()
        until(lambda: not self.on_primary("SELECT pid FROM pg_stat_replication"))

    def catch_up(self):
        """Waits until the standby shows all that the primary has committed."""
        [[position]] = self.on_primary("SELECT pg_current_wal_flush_lsn()::text")
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
        until(lambda: sql(self.standby.url(""), replayed)[0][0])

    def waiting_commits(self):
        """The pids of the primary's backends that have committed, and wait for the standby."""
        rows = self.on_primary("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
        return [pid for (pid,) in rows]

    def promote(self):
        """Crashes the primary and promotes the standby, with whatever it has received.

        In a synchronous pair, commits then wait for rebuild_standby() or set_synchronous(False).
        """
        self.primary.crash()
        self.primary, self.standby = self.standby, self.primary
        if not (self.primary.folder / "data/postmaster.pid").exists():
            self.primary.start()
        assert self.on_primary("SELECT pg_promote()") == [[True]]

    def fail_over(self):
        """The nodes swap roles: the old primary comes back, on its port, as the standby."""
        self.promote()
        self.rebuild_standby()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            for node in self.nodes:
                cleanup.push(node)
            self.primary.start()
            self.rebuild_standby()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()
