"""Checks requests and replies against Runpod's OpenAPI file, where $GPUFLEET_DATA has it."""

import functools
import json
import os
import re
from pathlib import Path

# What the API has gained since the file was published. Nothing else that it lacks is let through.
NEWER_GPU_FIELDS = ("minVcpuCountPerGpu", "minRamPerGpu")
NEWER_PARAMETERS = {("GET", "/v2/pods"): ("cursor", "limit")}


def find_spec():
    """Returns the Spec, or None where there is no file."""
    data = os.environ.get("GPUFLEET_DATA")
    path = Path(data or "", "specs", "runpod-v2.openapi.json")
    return _load(path) if data and path.is_file() else None


@functools.cache
def _load(path):
    return Spec(json.loads(path.read_text(encoding="utf-8")))


class Spec:
    def __init__(self, document):
        self.document = document
        gpu = document["components"]["schemas"]["CreateGpuConfig"].setdefault("properties", {})
        gpu.update({name: {"type": "integer", "minimum": 1} for name in NEWER_GPU_FIELDS})
        # Polls repeat the same bodies.
        self._body_errors = functools.lru_cache(256)(self._body_errors)

    def request_errors(self, request):
        template, operation = self._operation(request)
        if not operation:
            return ["no such operation"]
        declared = [self._resolved(parameter) for parameter in operation.get("parameters", [])]
        schemas = {each["name"]: each["schema"] for each in declared if each["in"] == "query"}
        errors = []
        for name, text in request.query.items():
            if name in schemas:
                errors += self._errors(schemas[name], _typed(text, schemas[name]))
            elif name not in NEWER_PARAMETERS.get((request.method, template), ()):
                errors.append(f"no parameter {name}")
        return errors + self._content_errors(operation.get("requestBody", {}), request)

    def reply_errors(self, request, reply):
        if not (operation := self._operation(request)[1]):
            return []
        replies = operation["responses"]
        if not (declared := replies.get(str(reply.status)) or (reply.status >= 400 and replies["default"])):
            return [f"no status {reply.status}"]
        return self._content_errors(self._resolved(declared), reply)

    def _operation(self, request):
        paths = self.document["paths"]
        for template in (request.path, re.sub(r"^(/v2/[^/]+)/[^/]+", r"\1/{id}", request.path)):
            if template in paths:
                return template, paths[template].get(request.method.lower())
        return None, None

    def _content_errors(self, declared, message):
        content, kind = declared.get("content", {}), message.headers.get("Content-Type")
        if not content:
            return ["a body where none belongs"] if message.body else []
        if kind not in content:
            return [f"no content of the type {kind}"]
        if not kind.endswith("json"):
            return []
        return self._body_errors(json.dumps(content[kind]["schema"]), message.body)

    def _body_errors(self, schema, body):
        return self._errors(json.loads(schema), json.loads(body))

    def _errors(self, schema, value):
        from jsonschema import Draft202012Validator

        validator = Draft202012Validator({**schema, "components": self.document["components"]})
        return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]

    def _resolved(self, item):
        if "$ref" not in item:
            return item
        section, name = item["$ref"].split("/")[-2:]
        return self.document["components"][section][name]


def _typed(text, schema):
    """Returns a query's value as its schema has it."""
    if schema.get("type") == "array":
        return text.split(",")
    if schema.get("type") == "integer" and text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text, text) if schema.get("type") == "boolean" else text
