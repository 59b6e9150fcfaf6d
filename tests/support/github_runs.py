"""GitHub's REST endpoint for the attempts of workflow runs."""

from support.github_errors import error
from support.github_schemas import padded
from support.http import Response


def is_run_read(request):
    return "/actions/runs/" in request.path


class WorkflowRuns:
    def __init__(self):
        self._attempts = {}
        self.routes = {("GET", "/actions/runs/{run_id}/attempts/{attempt_number}"): self._get}

    def report(self, run, attempt=1, status="in_progress", conclusion=None):
        """An attempt that was never reported is not found."""
        self._attempts[str(run), str(attempt)] = {"status": status, "conclusion": conclusion}

    def finish(self, run, attempt=1, conclusion="success"):
        self.report(run, attempt, "completed", conclusion)

    def _get(self, request, run, attempt):
        if not (state := self._attempts.get((run, attempt))):
            return error(404, "Not Found")
        return Response(200, padded("workflow-run", id=int(run), run_attempt=int(attempt), **state))
