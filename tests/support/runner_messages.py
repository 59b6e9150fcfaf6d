"""A job of a workflow file, as the message that GitHub would send to a runner."""

import re
import uuid

STRING, MAPPING, EXPRESSION = 0, 2, 3  # kinds of template token
DICTIONARY = 2  # a kind of context data


def template(value):
    if isinstance(value, dict):
        pairs = [{"key": template(key), "value": template(item)} for key, item in value.items()]
        return {"type": MAPPING, "map": pairs}
    parts = re.split(r"\$\{\{(.*?)\}\}", str(value))
    texts, expressions = parts[::2], parts[1::2]
    if not expressions:
        return {"type": STRING, "lit": texts[0]}
    if texts == ["", ""]:
        return {"type": EXPRESSION, "expr": expressions[0]}
    escaped = [re.sub("[{}']", r"\g<0>\g<0>", text) for text in texts]
    pattern = "".join(f"{text}{{{n}}}" for n, text in enumerate(escaped[:-1])) + escaped[-1]
    return {"type": EXPRESSION, "expr": f"format('{pattern}', {', '.join(expressions)})"}


def context(value):
    if not isinstance(value, dict):
        return value
    return {"t": DICTIONARY, "d": [{"k": key, "v": context(item)} for key, item in value.items()]}


def _reference(uses):
    if uses is None:
        return {"type": "script"}
    if uses.startswith("./"):
        return {"type": "repository", "repositoryType": "self", "path": uses}
    name, ref = uses.split("@")
    return {"type": "repository", "repositoryType": "GitHub", "name": name, "ref": ref}


def _step(number, spec):
    condition = spec.get("if", "success()")
    if not re.search(r"(always|cancelled|failure|success)\(\)", condition):
        condition = f"success() && ({condition})"
    inputs = {"script": spec["run"], "shell": "bash"} if "run" in spec else spec.get("with", {})
    return {
        "type": "action",
        "id": str(uuid.uuid4()),
        "name": f"step{number}",
        "contextName": spec.get("id", f"step{number}"),
        "displayNameToken": template(spec.get("name", f"Step {number}")),
        "reference": _reference(spec.get("uses")),
        "condition": condition,
        "continueOnError": template(f"${{{{ {spec.get('continue-on-error', 'false')} }}}}"),
        "environment": template(spec.get("env", {})),
        "inputs": template(inputs),
    }


def job_request(job, service, token, contexts):
    """`service` is where the runner fetches actions and reports; `contexts` has github at least."""
    variables = {
        "system.github.job": "job",
        "system.github.launch_endpoint": service,
        "system.github.results_endpoint": service,
        "DistributedTask.NewActionMetadata": "true",
        "DistributedTask.AllowRunnerContainerHooks": "true",
    }
    connection = {
        "name": "SystemVssConnection",
        "url": service,
        "data": {"ResultsServiceUrl": service},
        "authorization": {"scheme": "OAuth", "parameters": {"AccessToken": "the-runners-own"}},
    }
    empty = {name: {} for name in ("inputs", "matrix", "needs", "strategy", "vars")}
    return {
        "messageType": "RunnerJobRequest",
        "requestId": 1,
        "plan": {"planId": str(uuid.uuid4()), "planType": "actions", "version": 12},
        "timeline": {"id": str(uuid.uuid4())},
        "jobId": str(uuid.uuid4()),
        "jobName": "job",
        "jobDisplayName": "job",
        "jobContainer": template(job["container"]) if job.get("container") else None,
        "jobOutputs": template(job.get("outputs", {})),
        "resources": {"endpoints": [connection]},
        "variables": {
            **{name: {"value": value} for name, value in variables.items()},
            "system.github.token": {"value": token, "isSecret": True},
        },
        "contextData": {name: context(data) for name, data in {**empty, **contexts}.items()},
        "environmentVariables": [template(job.get("env", {}))],
        "workspace": {},
        "steps": [_step(number, spec) for number, spec in enumerate(job["steps"], 1)],
    }
