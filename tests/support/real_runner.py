"""Runs jobs on the worker of GitHub's own runner, which takes its job over a pipe.

    job = machine.start({"steps": [{"uses": ACTION, "with": {"id": "a"}}]})
    assert "Released 'a'" in job.end("succeeded")

The packaged runner predates `node24`. So the Action's copy asks for `node20`, and gets the node on
PATH. Nothing else in the Action is changed.
"""

import contextlib
import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

from support.act import ACTION, copy_action
from support.runner import NODE, end_processes_in, processes_in, runner_env
from support.runner_messages import job_request
from support.runner_service import RunnerService

NEW_JOB, CANCEL = 1, 2
POD_HOOK = Path(__file__).with_name("runner_pod.js")


def copy_for_this_runner(folder):
    copy_action(folder)
    manifest = folder / "contrib/post-step/action.yml"
    manifest.write_text(manifest.read_text().replace("using: node24", "using: node20"))


class Job:
    def __init__(self, root, env, service, request):
        self._service = service
        (orders, self._orders), (self._replies, replies) = os.pipe(), os.pipe()
        with open(root / "worker.log", "a") as log:
            self.worker = subprocess.Popen(
                [root / "bin/Runner.Worker", "spawnclient", str(orders), str(replies)],
                env=env,
                cwd=root,
                pass_fds=[orders, replies],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        os.close(orders)
        os.close(replies)
        self._send(NEW_JOB, json.dumps(request))

    def _send(self, kind, text):
        body = text.encode("utf-16-le")
        with open(self._orders, "wb", closefd=False) as pipe:
            pipe.write(struct.pack("<ii", kind, len(body)) + body)

    def cancel(self):
        self._send(CANCEL, "cancelled")

    def end(self, conclusion):
        """Waits for the job to end as succeeded, failed or canceled, and returns its log."""
        self.worker.wait(150)
        report, log = self._service.completion, self._service.log
        assert report and report["conclusion"].lower() == conclusion, log
        assert "Traceback" not in log and "unexpected" not in log, log
        self.outputs = {name: each["value"] for name, each in report.get("outputs", {}).items()}
        return log

    def close(self):
        self.worker.kill()
        self.worker.wait()
        os.close(self._orders)
        os.close(self._replies)


class Machine:
    """One self-hosted runner. Its steps find a folder to share with the test in $SHARED."""

    def __init__(self, folder, github, **env):
        self.root, self._github = folder / "machine", github
        self.shared, self.temp = self.root / "shared", self.root / "_work/_temp"
        self.workspace = self.root / "_work/app/app"
        for made in (self.shared, self.workspace):
            made.mkdir(parents=True)
        self.actions = {ACTION: self.root / "mutex"}
        copy_for_this_runner(self.actions[ACTION])
        self._install()
        self._stack, self._runs = contextlib.ExitStack(), 0
        self.env = {
            **runner_env(folder / "home"),
            "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
            "DOTNET_EnableDiagnostics": "0",
            "DOTNET_TieredPGO": "0",
            "SHARED": self.shared,
            **env,
        }

    def _install(self):
        """The runner works beside its own program, so that much of it has to be a copy."""
        assert "MUTEX_TEST_RUNNER" in os.environ, "GitHub's runner is packaged for Linux on x86-64"
        (self.root / "bin").mkdir()
        for part in Path(os.environ["MUTEX_TEST_RUNNER"], "lib/actions-runner/bin").iterdir():
            place = shutil.copy if part.name.startswith("Runner.Worker") else os.symlink
            place(part, self.root / "bin" / part.name)
        node = self.root / "externals/node20/bin/node"
        node.parent.mkdir(parents=True)
        node.symlink_to(NODE)

    def start(self, job, run=None, token=None, **contexts):
        """`job` is as in a workflow file. With a `container`, it runs as in a pod of its own."""
        self._runs += 1
        service = self._stack.enter_context(RunnerService(self.actions))
        settings = {"agentName": "test", "serverUrl": service.address, "workFolder": "_work"}
        settings["gitHubUrl"] = f"{service.address}/{self._github.repository}"
        (self.root / ".runner").write_text(json.dumps(settings))
        contexts["github"] = {
            "repository": self._github.repository,
            "server_url": "https://github.example",
            "api_url": self._github.address,
            "graphql_url": self._github.env["GITHUB_GRAPHQL_URL"],
            "workflow": "Deploy",
            "actor": "octocat",
            "run_id": str(run or self._runs),
            "run_number": str(run or self._runs),
            "run_attempt": "1",
            "sha": self._github.source_commit,
            "event_name": "push",
            "event": {},
        }
        request = job_request(job, service.address, token or self._github.token, contexts)
        pod = {"ACTIONS_RUNNER_CONTAINER_HOOKS": POD_HOOK, "POD": self.root / "pod"}
        env = {**self.env, **pod} if job.get("container") else self.env
        started = Job(self.root, env, service, request)
        self._stack.callback(started.close)
        return started

    def renewers(self):
        return [pid for pid, line in processes_in(self.root).items() if "--action renew" in line]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._stack:
            end_processes_in(self.root)
