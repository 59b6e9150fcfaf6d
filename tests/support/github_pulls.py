"""GitHub's REST endpoints for pull requests and their comments."""

import math
from urllib.parse import urlencode

from support.github_database import BOT, timestamp
from support.github_errors import error
from support.github_schemas import padded
from support.http import Response


class PullRequests:
    def __init__(self, github):
        self.github = github
        # Who the token comments as. A personal token would be ("octocat", "MEMBER").
        self.token_author = (BOT[0], "NONE")
        self._pulls, self._threads, self._comments = {}, {}, {}
        self.routes = {
            ("GET", "/pulls/{pull_number}"): self._get_pull,
            ("GET", "/issues/{issue_number}"): self._get_issue,
            ("GET", "/issues/{issue_number}/comments"): self._list_comments,
            ("POST", "/issues/{issue_number}/comments"): self._create_comment,
            ("PATCH", "/issues/comments/{comment_id}"): self._edit_comment,
        }

    def open(self, number, body=None, labels=(), login="octocat", association="MEMBER"):
        """Opens or replaces a pull request, and returns the event that a run would get for it."""
        pull = self._pulls[str(number)] = {
            "number": number,
            "body": body,
            "labels": [padded("label", name=name) for name in labels],
            "user": padded("simple-user", login=login, type="User"),
            "author_association": association,
        }
        self._threads.setdefault(str(number), [])
        return {"number": number, "pull_request": pull}

    def comment(self, number, body, login="octocat", association="MEMBER"):
        kind = "Bot" if login.endswith("[bot]") else "User"
        identifier, now = 9001 + len(self._comments), timestamp(self.github.now())
        comment = self._comments[str(identifier)] = padded(
            "issue-comment",
            id=identifier,
            url=f"{self.github.api}/issues/comments/{identifier}",
            body=body,
            user=padded("simple-user", login=login, type=kind),
            author_association=association,
            created_at=now,
            updated_at=now,
        )
        self._threads[str(number)].append(comment)
        return comment

    def comments(self, number):
        """The text of each comment, oldest first."""
        return [comment["body"] for comment in self._threads[str(number)]]

    def _show(self, schema_name, number, **more):
        if number not in self._pulls:
            return error(404, "Not Found")
        fields = {**self._pulls[number], "comments": len(self._threads[number]), **more}
        return Response(200, padded(schema_name, state="open", **fields))

    def _get_pull(self, request, number):
        return self._show("pull-request", number)

    def _get_issue(self, request, number):
        links = dict.fromkeys(["diff_url", "html_url", "patch_url"])
        links["url"] = f"{self.github.api}/pulls/{number}"
        return self._show("issue", number, pull_request=links)

    def _list_comments(self, request, number):
        if number not in self._pulls:
            return error(404, "Not Found")
        thread = self._threads[number]
        size = min(int(request.query.get("per_page", 30)), 100)
        page, last = int(request.query.get("page", 1)), math.ceil(len(thread) / size)
        url = f"{self.github.api_by_id}/issues/{number}/comments"
        neighbours = [
            ("prev", page - 1, page > 1),
            ("next", page + 1, page < last),
            ("last", last, page < last),
            ("first", 1, page > 1),
        ]
        link = ", ".join(
            f'<{url}?{urlencode({**request.query, "page": other})}>; rel="{relation}"'
            for relation, other, exists in neighbours
            if exists
        )
        shown = [dict(comment) for comment in thread[(page - 1) * size : page * size]]
        return Response(200, shown, {"Link": link} if link else {})

    def _create_comment(self, request, number):
        if number not in self._pulls:
            return error(404, "Not Found")
        body = request.json["body"]
        return _refusal(body) or Response(201, dict(self.comment(number, body, *self.token_author)))

    def _edit_comment(self, request, identifier):
        if not (comment := self._comments.get(identifier)):
            return error(404, "Not Found")
        if refusal := _refusal(request.json["body"]):
            return refusal
        comment.update(body=request.json["body"], updated_at=timestamp(self.github.now()))
        return Response(200, dict(comment))


def _refusal(body):
    if body.strip() and len(body) <= 65536:
        return None
    return error(422, "Validation Failed", errors=[{"code": "unprocessable", "field": "body"}])
