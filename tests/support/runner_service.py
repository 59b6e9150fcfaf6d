"""The side of GitHub that a runner talks to: it hands out actions, and takes logs and results."""

import io
import tarfile

from support.http import Response, Server


class RunnerService(Server):
    def __init__(self, actions):
        """`actions` maps OWNER/NAME@REF to a folder."""
        super().__init__()
        self._actions, self._logs = actions, []
        self.completion = None

    @property
    def log(self):
        """Of the steps that have ended. The runner has masked it."""
        return b"".join(self._logs).decode()

    def answer(self, request):
        path = request.path
        if path.endswith("/runnerresolve/actions"):
            return Response(200, {"actions": dict(map(self._resolve, request.json["actions"]))})
        if path.startswith("/tarball/"):
            return Response(200, self._tarball(path.removeprefix("/tarball/")))
        if path.endswith("SignedBlobURL"):
            # The log of the whole job repeats those of its steps.
            url = f"{self.address}/{'step-log' if 'StepLogs' in path else 'other-upload'}?"
            return Response(200, {"logs_url": url, "summary_url": url, "soft_size_limit": 2**20})
        if path == "/step-log":
            self._logs.append(request.body)
        elif path.endswith("/completejob"):
            self.completion = request.json
        return Response(200, {"ok": True})

    def _resolve(self, wanted):
        name, key = wanted["action"], f"{wanted['action']}@{wanted['version']}"
        found = {"name": name, "resolved_name": name, "version": wanted["version"]}
        return key, {**found, "resolved_sha": "a" * 40, "tar_url": f"{self.address}/tarball/{key}"}

    def _tarball(self, key):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            archive.add(self._actions[key], "repository")
        return packed.getvalue()
