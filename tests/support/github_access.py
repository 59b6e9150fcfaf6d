"""What a token and a person may do in the stand-in's repository."""

import re

from support.github_schemas import padded
from support.http import Response

SCOPES = ("actions", "contents", "issues", "pull_requests")
# The scopes of which a route needs one. The other routes are metadata, which any token may read.
NEEDS = {
    "/git/": ["contents"],
    "/actions/": ["actions"],
    "/pulls/": ["pull_requests"],
    "/issues/.*comments": ["issues", "pull_requests"],
    "/issues/": ["issues"],
}
# `permission` is coarser than the role.
PERMISSIONS = {"maintain": "write", "triage": "read"}


def allows(grants, route, write):
    """`grants` is a workflow's `permissions:`, such as {"contents": "read"}."""
    scopes = next((scopes for start, scopes in NEEDS.items() if re.match(start, route)), None)
    enough = ("write",) if write else ("read", "write")
    return not scopes or any(grants.get(scope) in enough for scope in scopes)


class Collaborators:
    def __init__(self):
        self.roles = {}  # login to admin, maintain, write, triage or read
        self.routes = {("GET", "/collaborators/{username}/permission"): self._permission}

    def _permission(self, request, login):
        role = self.roles.get(login, "none")
        user = padded("collaborator", login=login, role_name=role)
        body = {"permission": PERMISSIONS.get(role, role), "role_name": role, "user": user}
        return Response(200, body)
