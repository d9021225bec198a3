"""The policy in docs/aws.md is exactly what the adapter calls."""

import ast
import json
import re
from pathlib import Path

from gpufleet.clouds import aws

PACKAGE = Path(aws.__file__).parent


def actions_called(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and re.search(r"\bapi\.(call|items)$", ast.unparse(node.func)):
            action, *rest = [ast.literal_eval(argument) for argument in node.args[1:]]
            service = rest[0] if rest and node.func.attr == "call" else "ec2"
            yield f"{service.replace('-', '')}:{action}"


def test_the_documented_policy_has_every_call_and_no_other():
    manual = (Path(__file__).parents[3] / "docs/aws.md").read_text()
    policy = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    assert allowed == {action for path in PACKAGE.glob("*.py") for action in actions_called(path.read_text())}


def test_only_one_module_can_make_a_client():
    making = re.compile(r"import boto3|botocore\.session|_client\(")
    assert [path.name for path in PACKAGE.glob("*.py") if making.search(path.read_text())] == ["api.py"]
