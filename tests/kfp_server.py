"""A stand-in for the Kubeflow Pipelines API server. It keeps state, and checks each request against the REST schema."""

import contextlib
import email
import email.policy
import itertools
import json
import os
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import jsonschema
import pytest
import yaml

from kfp_rlhf.pipelines.cli import main

ROOT = "s3://team/rlhf"
_PAGE_SIZE = 2  # Whatever is asked for, so that a client that reads one page fails.
_RECIPE = "name: {name}\nmodel: org/model\ndata: {{instructions: 's3://team/chats.jsonl'}}\nsft: {{lr: 1e-5}}\n"


class SchemaError(Exception):
    pass


class Refusal(Exception):
    def __init__(self, status, message="refused"):
        self.status, self.message = status, message


class Schema:
    def __init__(self, path):
        document = json.loads(path.read_text())
        self.paths, self.definitions = document["paths"], _closed(document["definitions"])

    def check(self, method, target, content_type, body):
        """The request's operation and its arguments."""
        address = urlsplit(target)
        operation, arguments = self._route(method.lower(), address.path)
        declared = {(each["in"], each["name"]): each for each in operation.get("parameters", [])}
        given = {("path", name): value for name, value in arguments.items()}
        given |= {("query", name): value for name, value in parse_qsl(address.query, keep_blank_values=True)}
        if content_type.startswith("multipart/form-data"):
            given |= {("formData", name): value for name, value in _form(content_type, body)}
        elif body:
            given[next((key for key in declared if key[0] == "body"), ("body", "body"))] = json.loads(body)
        if unknown := given.keys() - declared.keys():
            raise SchemaError(f"unknown parameters {unknown}")
        if missing := {key for key, each in declared.items() if each.get("required")} - given.keys():
            raise SchemaError(f"missing parameters {missing}")
        for key, value in given.items():
            if key[0] == "body":
                self.validate(value, declared[key]["schema"])
            elif key == ("query", "filter"):
                self.validate(json.loads(value), {"$ref": "#/definitions/v2beta1Filter"})
            elif key[0] == "query":
                typed = int(value) if declared[key]["type"] == "integer" and value.isdigit() else value
                self.validate(typed, {word: declared[key][word] for word in ("type", "enum") if word in declared[key]})
        return operation, {name: value for (_, name), value in given.items()}

    def validate(self, value, schema):
        validator = jsonschema.Draft4Validator(schema | {"definitions": self.definitions})
        if error := next(validator.iter_errors(value), None):
            raise SchemaError(f"{error.json_path}: {error.message}")

    def _route(self, method, path):
        for template in sorted(self.paths, key=lambda template: template.count("{")):
            match = re.fullmatch(re.sub(r"\{.*?}", "([^/:]+)", template), path)
            if match and method in self.paths[template]:
                names = re.findall(r"\{(.*?)}", template)
                return self.paths[template][method], dict(zip(names, map(unquote, match.groups()), strict=True))
        raise SchemaError(f"no operation {method} {path}")


def _closed(schema):
    """The schema with unknown fields refused."""
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | closed if "properties" in schema else closed


def _form(content_type, body):
    message = email.message_from_bytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + body, policy=email.policy.HTTP
    )
    for part in message.iter_parts():
        yield part.get_param("name", header="content-disposition"), part.get_payload(decode=True)


class Backend:
    """The rules of KFP 2.17 that the client depends on. Each public method is an operation of the schema."""

    def __init__(self, schema):
        self.schema, self.url = schema, None
        self.profile = self.token = None  # In multi-user mode: the one namespace, and the token that opens it.
        self.page = None  # A status and HTML that something in front of the server gives instead.
        self.before = defaultdict(list)  # For an operation: functions, of which each request first calls the next.
        self.pipelines, self.versions, self.experiments, self.runs, self.recurring = [], [], [], [], []
        self.operations, self.headers, self.violations = [], [], []
        self.allowed_accounts = ["editor", "default-editor"]
        self.most_enabled = 0
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def answer(self, method, target, headers, body):
        with self._lock:
            self.headers.append(headers)
            if self.page:
                return self.page
            try:
                operation, arguments = self.schema.check(method, target, headers.get("Content-Type", ""), body)
                result = self._perform(operation["operationId"].rpartition("_")[2], arguments, headers)
                self.schema.validate(result, operation["responses"]["200"]["schema"])
                return 200, json.dumps(result)
            except Refusal as refusal:
                return refusal.status, json.dumps({"message": refusal.message})
            except Exception as error:
                self.violations.append(f"{method} {target}: {error!r}")
                return 400, json.dumps({"message": repr(error)})

    def _perform(self, name, arguments, headers):
        self.operations.append(name)
        if self.before[name]:
            self.before[name].pop(0)()
        if self.token and name != "GetHealthz" and headers.get("Authorization") != f"Bearer {self.token}":
            raise Refusal(401)
        result = getattr(self, re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower())(**arguments)
        self.most_enabled = max(self.most_enabled, sum(each["status"] == "ENABLED" for each in self.recurring))
        return {key: value for key, value in result.items() if value}  # As protobuf's JSON does.

    def fail(self, operation, status, times=1):
        def refuse():
            raise Refusal(status, "as the test asked")

        self.before[operation] += [refuse] * times

    def get_healthz(self):
        return {"multi_user": bool(self.profile), "pipeline_store": "database"}

    def create_pipeline(self, pipeline):
        self._admit(pipeline.get("namespace"))
        return self._add(self.pipelines, "pipeline_id", pipeline, unique=["name"])

    def get_pipeline_by_name(self, name, namespace=None):
        self._admit(namespace)
        return self._one(self.pipelines, name=name)

    def upload_pipeline_version(self, uploadfile, name, pipelineid):
        self._one(self.pipelines, pipeline_id=pipelineid)
        spec = next(yaml.load_all(uploadfile, yaml.CSafeLoader))
        version = {"pipeline_id": pipelineid, "name": name, "display_name": name, "pipeline_spec": spec}
        return self._add(self.versions, "pipeline_version_id", version, unique=["pipeline_id", "name"])

    def list_pipeline_versions(self, pipeline_id, **query):
        return _page("pipeline_versions", _matching(self.versions, {"pipeline_id": pipeline_id}), **query)

    def create_experiment(self, experiment):
        self._admit(experiment.get("namespace"))
        return self._add(self.experiments, "experiment_id", experiment, unique=["display_name"])

    def list_experiments(self, namespace=None, **query):
        self._admit(namespace)
        return _page("experiments", self.experiments, **query)

    def create_run(self, run):
        self._check_runnable(run)
        return self._add(self.runs, "run_id", self._with_account(run) | {"state": "PENDING"})

    def get_run(self, run_id):
        return self._one(self.runs, run_id=run_id)

    def list_runs(self, namespace=None, **query):
        self._admit(namespace)
        return _page("runs", self.runs, **query)

    def create_recurring_run(self, recurring_run):
        self._check_runnable(recurring_run)
        if not 1 <= int(recurring_run.get("max_concurrency", 0)) <= 10:
            raise Refusal(400, "max_concurrency is out of range")
        return self._add(
            self.recurring,
            "recurring_run_id",
            self._with_account(recurring_run) | {"status": f"{recurring_run['mode']}D"},
        )

    def list_recurring_runs(self, namespace=None, **query):
        self._admit(namespace)
        return _page("recurringRuns", self.recurring, **query)

    def enable_recurring_run(self, recurring_run_id):
        self._one(self.recurring, recurring_run_id=recurring_run_id).update(mode="ENABLE", status="ENABLED")
        return {}

    def disable_recurring_run(self, recurring_run_id):
        self._one(self.recurring, recurring_run_id=recurring_run_id).update(mode="DISABLE", status="DISABLED")
        return {}

    def delete_recurring_run(self, recurring_run_id, propagation_policy=None):
        self.recurring.remove(self._one(self.recurring, recurring_run_id=recurring_run_id))
        if propagation_policy != "ORPHAN":  # Kubernetes collects the Workflows that it owns.
            for run in _matching(self.runs, {"recurring_run_id": recurring_run_id, "state": "RUNNING"}):
                run["state"] = "FAILED"
        return {}

    def _admit(self, namespace):
        if self.profile and namespace != self.profile:
            raise Refusal(403, f"no rights in namespace {namespace}") if namespace else Refusal(400, "no namespace")

    def _with_account(self, run):
        """From 2.18, another than the server's own must be on a list."""
        own = "default-editor" if self.profile else "pipeline-runner"
        if run.get("service_account", own) not in (own, *self.allowed_accounts):
            raise Refusal(400, "the service account is not allowed")
        return {"service_account": own} | run

    def _check_runnable(self, run):
        self._one(self.experiments, experiment_id=run["experiment_id"])
        spec = self._one(self.versions, **run["pipeline_version_reference"])["pipeline_spec"]
        for name, parameter in spec["root"]["inputDefinitions"]["parameters"].items():
            if not parameter.get("isOptional") and name not in run["runtime_config"].get("parameters", {}):
                raise Refusal(400, f"parameter {name} has no value")

    def _add(self, records, id_field, record, unique=()):
        if unique and _matching(records, {field: record[field] for field in unique}):
            raise Refusal(409, "the name is taken")
        number = next(self._numbers)
        records.append(record | {id_field: f"id-{number}", "created_at": f"{2001 + number}-01-01T00:00:00Z"})
        return records[-1]

    def _one(self, records, **fields):
        for record in _matching(records, fields):
            return record
        raise Refusal(404, f"nothing has {fields}")


def _matching(records, fields):
    return [record for record in records if all(record.get(name) == value for name, value in fields.items())]


def _page(key, records, page_size=None, page_token="0", filter="{}"):
    predicates = json.loads(filter).get("predicates", [])
    assert all(predicate["operation"] == "EQUALS" for predicate in predicates)
    found = _matching(records, {predicate["key"]: predicate["string_value"] for predicate in predicates})
    start, end = int(page_token), int(page_token) + _PAGE_SIZE
    return {key: found[start:end], "total_size": len(found), "next_page_token": str(end) if end < len(found) else ""}


@contextlib.contextmanager
def serve(backend, tls=None):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text = backend.answer(self.command, self.path, self.headers, body)
            self.send_response(status)
            self.send_header("Location", "/login")  # Only a redirect's is followed.
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def kfp(assets, monkeypatch):
    """A single-user server, in KF_PIPELINES_ENDPOINT. The test fails if any request breaks the schema."""
    for name in [name for name in os.environ if name.startswith(("KF_PIPELINES_", "RLHF_KFP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    backend = Backend(Schema(assets / "kubernetes" / "kfp_api_single_file.swagger.json"))
    with serve(backend) as backend.url:
        monkeypatch.setenv("KF_PIPELINES_ENDPOINT", backend.url)
        yield backend
    assert backend.violations == []


@pytest.fixture
def recipe(tmp_path):
    """Gives the arguments that name a small recipe, which a cluster could run, and its root."""

    def write(name="support"):
        path = tmp_path / f"{name}.yaml"
        path.write_text(_RECIPE.format(name=name))
        return [str(path), "--root", ROOT]

    return write


@pytest.fixture
def rlhf(capfd):
    """Runs a command that must end with `code`, and gives its output."""

    def run(*arguments, code=0):
        ended, output = main([str(argument) for argument in arguments]), capfd.readouterr()
        assert ended == code, output.err
        return output

    return run
