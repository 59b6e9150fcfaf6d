"""The stand-ins for GitHub and Slack are as awkward as the services, and their checks bite."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import pytest

from support.github import GitHub, is_graphql
from support.github_errors import primary_limit, secondary_limit
from support.github_git import ABSENT
from support.http import Response, delay, drop, fail, redirect
from support.processes import until
from support.slack import Slack, rate_limit

REPO = "/repos/acme/app"
LOCK = "refs/locks/a"
MUTATION = "mutation($input: UpdateRefsInput!) { updateRefs(input: $input) { clientMutationId } }"


@pytest.fixture
def github():
    with GitHub() as server:
        yield server


def call(server, method, path, body=None, token=None, headers=()):
    headers = {
        "Authorization": f"Bearer {token or server.token}",
        "Content-Type": "application/json",
        "User-Agent": "test",
        **dict(headers),
    }
    with closing(http.client.HTTPConnection(server.address.removeprefix("http://"))) as connection:
        path = path.removeprefix(server.address)
        connection.request(method, path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        return Response(reply.status, json.loads(reply.read() or "null"), reply.headers)


def swap(github, *changes, force=True, node=GitHub.node_id, token=None, query=MUTATION):
    """Returns "ok", or the error's type."""
    updates = [
        {"name": n, "beforeOid": old, "afterOid": new, "force": force} for n, old, new in changes
    ]
    variables = {"input": {"repositoryId": node, "refUpdates": updates}}
    reply = call(github, "POST", "/graphql", {"query": query, "variables": variables}, token)
    assert reply.status == 200
    return reply.body["errors"][0].get("type", "untyped") if "errors" in reply.body else "ok"


def test_update_refs_is_an_atomic_compare_and_swap(github):
    one, two = github.commit("one"), github.commit("two")
    assert swap(github, (LOCK, ABSENT, one)) == "ok"
    assert swap(github, ("refs/locks/b", ABSENT, two), (LOCK, two, ABSENT)) == "untyped"
    assert swap(github, (f"{LOCK}/b", ABSENT, two)) == "untyped"
    assert swap(github, ("refs/locks/b..c", ABSENT, two)) == "untyped"
    assert swap(github, (LOCK, one, two), force=False) == "UNPROCESSABLE"
    assert swap(github, (LOCK, one, "1" * 40)) == "UNPROCESSABLE"
    assert swap(github, (LOCK, one, two), node="R_other") == "NOT_FOUND"
    assert swap(github, (LOCK, one, two), token=github.read_only_token) == "FORBIDDEN"
    assert github.refs("refs/locks/") == {LOCK: one}
    assert swap(github, (LOCK, one, ABSENT), ("refs/locks/b", ABSENT, two)) == "ok"
    assert github.refs("refs/locks/") == {"refs/locks/b": two}
    assert swap(github, (LOCK, one, ABSENT)) == "untyped"


def test_one_of_many_racers_wins(github):
    commits = [github.commit(f"racer {number}") for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda sha: swap(github, (LOCK, ABSENT, sha)), commits))
    assert results.count("ok") == 1
    assert github.message(LOCK) == f"racer {results.index('ok')}"


def test_rest_has_no_compare_and_swap_outside_branches(github):
    name, unrelated = "locks/dépl\u2028oy#1", github.commit("unrelated")
    ref = {"ref": f"refs/{name}", "sha": github.source_commit}
    path = f"{REPO}/git/refs/{quote(name)}"
    assert call(github, "POST", f"{REPO}/git/refs", ref).status == 201
    for taken in (name, f"{name}/below", "locks/a b", "locks/" + "é" * 123):
        refused = {**ref, "ref": f"refs/{taken}"}
        assert call(github, "POST", f"{REPO}/git/refs", refused).status == 422
    move = {"sha": unrelated, "force": False}
    assert call(github, "PATCH", f"{REPO}/git/refs/heads/main", move).status == 422
    assert call(github, "PATCH", path, move).status == 200
    [found] = call(github, "GET", f"{REPO}/git/matching-refs/locks/d").body
    assert (found["ref"], found["object"]["sha"]) == (f"refs/{name}", unrelated)
    assert call(github, "GET", f"{REPO}/git/ref/locks/d").status == 404
    assert [call(github, "DELETE", path).status for _ in range(2)] == [204, 422]


def test_commits_are_dated_by_the_servers_clock(github):
    github.clock_offset = 7200
    entry = {"path": "a/lock", "mode": "100644", "type": "blob", "content": "x"}
    tree = call(github, "POST", f"{REPO}/git/trees", {"tree": [entry]}).body["sha"]
    sent = {"message": "# é\n\n{}\n\n", "tree": tree, "parents": [github.source_commit]}
    assert call(github, "POST", f"{REPO}/git/commits", {**sent, "tree": "1" * 40}).status == 422
    earliest = int(time.time()) + 7200
    made = call(github, "POST", f"{REPO}/git/commits", sent)
    dated = datetime.fromisoformat(made.body["committer"]["date"])
    assert earliest <= dated.timestamp() <= parsedate_to_datetime(made.headers["Date"]).timestamp()
    assert made.body["message"] == "# é\n\n{}"
    assert call(github, "GET", made.body["url"]).body == made.body
    source = call(github, "GET", made.body["parents"][0]["url"]).body
    assert (dated - datetime.fromisoformat(source["committer"]["date"])).days == 1


def test_unchanged_polls_are_free_and_reads_can_lag(github):
    path = f"{REPO}/git/matching-refs/locks/"
    github.lag(reads=2)
    first = call(github, "GET", path)
    github.set_ref(LOCK, github.source_commit)
    polls = [
        call(github, "GET", path, headers={"If-None-Match": first.headers["ETag"]})
        for _ in range(3)
    ]
    assert [poll.status for poll in polls] == [304, 304, 200]
    assert [request.cost_quota for request in github.requests] == [True, False, False, True]
    github.lag(seconds=600)
    github.set_ref(LOCK, None)
    assert call(github, "GET", f"{REPO}/git/ref/locks/a").status == 200


def test_tokens_and_missing_renamed_and_empty_repositories(github):
    ref = {"ref": LOCK, "sha": github.source_commit}
    assert call(github, "GET", REPO, token="wrong").status == 401
    assert call(github, "GET", REPO, token=github.read_only_token).status == 200
    assert call(github, "POST", f"{REPO}/git/refs", ref, github.read_only_token).status == 403
    assert call(github, "GET", "/repos/acme/missing").status == 404
    github.rename("acme/new")
    assert call(github, "POST", f"{REPO}/git/refs", ref).status == 307
    moved = call(github, "GET", REPO)
    assert moved.status == 301
    assert call(github, "GET", moved.headers["Location"]).body["node_id"] == github.node_id
    with GitHub(empty=True) as empty:
        assert call(empty, "GET", f"{REPO}/git/matching-refs/locks/").status == 409


@pytest.mark.parametrize("applied", [False, True])
def test_a_failed_or_lost_write_may_have_landed(github, applied):
    github.inject(fail(502, applied))
    ref = {"ref": LOCK, "sha": github.source_commit}
    assert call(github, "POST", f"{REPO}/git/refs", ref).status == 502
    dropped = github.inject(drop(applied), when=is_graphql)
    assert call(github, "GET", REPO).status == 200
    with pytest.raises(ConnectionError):
        swap(github, ("refs/locks/b", ABSENT, github.source_commit))
    assert len(github.refs("refs/locks/")) == (2 if applied else 0)
    dropped.hits[0].apply()
    assert "refs/locks/b" in github.refs()


def test_rate_limits_and_redirects(github):
    github.inject(primary_limit(30), times=2)
    github.inject(secondary_limit(7))
    github.inject(redirect(f"{github.address}/elsewhere"))
    assert swap(github, (LOCK, ABSENT, github.source_commit)) == "RATE_LIMIT"
    primary, secondary, moved, normal = (call(github, "GET", REPO) for _ in range(4))
    assert (primary.status, primary.headers["x-ratelimit-remaining"]) == (403, "0")
    assert (secondary.status, secondary.headers["Retry-After"]) == (403, "7")
    assert (moved.status, moved.headers["Location"]) == (307, f"{github.address}/elsewhere")
    assert (normal.status, normal.headers["x-ratelimit-remaining"]) == (200, "999")


def test_a_held_request_blocks_neither_others_nor_the_end():
    with ThreadPoolExecutor() as pool, GitHub() as github:
        held = github.inject(delay())
        resumed = pool.submit(call, github, "GET", REPO)
        until(lambda: held.hits)
        assert call(github, "GET", REPO).status == 200
        assert not resumed.done()
        github.resume()
        assert resumed.result().status == 200
        held = github.inject(delay())
        abandoned = pool.submit(call, github, "GET", REPO)
        until(lambda: held.hits)
    assert isinstance(abandoned.exception(), ConnectionError)


def test_pull_requests_and_paged_comments(github):
    github.pulls.open(7, "Ship it", labels=["SKIP_MUTEX"])
    for kind in ("pulls", "issues"):
        shown = call(github, "GET", f"{REPO}/{kind}/7").body
        assert (shown["body"], shown["labels"][0]["name"]) == ("Ship it", "SKIP_MUTEX")
    for number in range(100):
        github.pulls.comment(7, str(number))
    own = call(github, "POST", f"{REPO}/issues/7/comments", {"body": "Locked"}).body
    assert call(github, "PATCH", own["url"], {"body": "x" * 65537}).status == 422
    assert call(github, "PATCH", own["url"], {"body": "Released"}).status == 200
    first = call(github, "GET", f"{REPO}/issues/7/comments?per_page=500")
    following = first.headers["Link"].partition('>; rel="next"')[0].lstrip("<")
    [last] = call(github, "GET", following).body
    assert (len(first.body), last["body"], last["user"]["type"]) == (100, "Released", "Bot")


def test_a_token_reaches_only_what_it_was_granted(github):
    github.pulls.open(7)
    github.runs.report(1)
    paths = ["pulls/7", "issues/7", "issues/7/comments", "actions/runs/1/attempts/1"]
    paths += ["git/ref/heads/main", "collaborators/octocat/permission"]

    def statuses(**grants):
        token = github.token_with(**grants)
        return [call(github, "GET", f"{REPO}/{path}", token=token).status for path in paths]

    assert statuses() == [403, 403, 403, 403, 403, 200]
    assert statuses(pull_requests="read") == [200, 403, 200, 403, 403, 200]
    assert statuses(actions="read", contents="write") == [403, 403, 403, 200, 200, 200]
    change = (LOCK, ABSENT, github.source_commit)
    assert swap(github, change, token=github.token_with(pull_requests="write")) == "FORBIDDEN"
    assert swap(github, change, token=github.token_with(contents="write")) == "ok"


def test_each_attempt_of_a_run_has_its_own_status(github):
    github.runs.finish(5, conclusion="cancelled")
    github.runs.report(5, attempt=2, status="waiting")
    first, second, third = (
        call(github, "GET", f"{REPO}/actions/runs/5/attempts/{attempt}") for attempt in (1, 2, 3)
    )
    assert (first.body["status"], first.body["conclusion"]) == ("completed", "cancelled")
    assert (second.body["status"], second.body["conclusion"]) == ("waiting", None)
    assert third.status == 404


def test_a_collaborators_permission_is_coarser_than_the_role(github):
    github.collaborators.roles.update(ann="maintain", bob="triage")
    assert [
        call(github, "GET", f"{REPO}/collaborators/{login}/permission").body["permission"]
        for login in ("ann", "bob", "mallory")
    ] == ["write", "read", "none"]


def answer_wrongly(github):
    github.inject(lambda request: Response(200, [{"ref": LOCK}]))
    call(github, "GET", f"{REPO}/git/matching-refs/locks/")


@pytest.mark.parametrize(
    ("offence", "complaint"),
    [
        (lambda hub: call(hub, "POST", f"{REPO}/git/refs", {"ref": LOCK}), "'sha' is a required"),
        (lambda hub: call(hub, "PATCH", f"{REPO}/git/{LOCK}", {"sha": "", "forse": 1}), "forse"),
        (lambda hub: call(hub, "GET", f"{REPO}/git/nothing"), "no such endpoint"),
        (lambda hub: swap(hub, query=MUTATION.replace("clientMutationId", "oid")), "field 'oid'"),
        (lambda hub: swap(hub, (LOCK, ABSENT, None)), "afterOid"),
        (answer_wrongly, "response 200"),
    ],
)
def test_breaking_a_schema_fails_the_test(offence, complaint):
    with pytest.raises(AssertionError, match=complaint), GitHub() as github:
        offence(github)


def test_slack_reports_failure_as_http_200():
    def post(channel, **more):
        return call(
            slack, "POST", "/api/chat.postMessage", {"channel": channel, "text": "é"}, **more
        )

    with Slack() as slack:
        failures = [post("deploys", token="wrong"), post("#nowhere"), post("#uninvited")]
        assert [(reply.status, reply.body) for reply in failures] == [
            (200, {"ok": False, "error": error})
            for error in ("invalid_auth", "channel_not_found", "not_in_channel")
        ]
        slack.inject(rate_limit(3))
        limited = post("#deploys")
        assert (limited.status, limited.headers["Retry-After"]) == (429, "3")
        assert post("#deploys").body["ok"]
        assert slack.messages == [{"channel": "#deploys", "text": "é"}]
