import jsonschema
import pytest

from gpufleet.spec.schema import stack_file_schema
from gpufleet.spec.yaml_file import read_yaml
from tests.spec.stacks import EVERY_KEY, ROOT, SAMPLES, replaced


@pytest.fixture(scope="module")
def validator():
    schema = stack_file_schema()
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def as_file(config):
    return {"config": {f"gpufleet:{name}": value for name, value in config.items()}}


def test_valid_stacks_pass(validator):
    validator.validate(as_file(EVERY_KEY))
    validator.validate(as_file(replaced(EVERY_KEY, ("secrets", "A"), {"secure": "v1"})))
    for path in [*SAMPLES.glob("Pulumi.*.yaml"), *ROOT.glob("stacks/Pulumi.*.yaml")]:
        validator.validate(read_yaml(path, "")[0])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("fleet",), {}),
        (("outputs",), "short"),
        (("fleets", "cloud", "on_drift"), "idle"),
        (("jobs", "j", "renamed_from"), "Old"),
        (("backends", "gpc"), {}),
        (("backends", "aws", "network"), {"subnet": ["s"]}),
        (("backends", "aws", "network"), "manged"),
        (("fleets", "Big"), {"nodes": 1}),
        (("fleets", "cloud", "spot_policy"), "ondemand"),
        (("fleets", "cloud", "nodes"), {"mn": 1}),
        (("fleets", "cloud", "blocks"), "half"),
        (("fleets", "shelf", "ssh_config", "hosts"), [{"port": 22}]),
        (("jobs", "j", "resources", "gpu"), {"nmae": "L4"}),
        (("jobs", "j", "priority"), 101),
        (("jobs", "j", "docker"), True),
        (("jobs", "j", "matrix"), {"SEED": "1-20"}),
        (("jobs", "j", "matrix"), {"SEED": []}),
        (("jobs", "j", "matrix"), {"learning-rate": [1]}),
        (("jobs", "j", "after"), ["sweep/SEED=1"]),
        (("jobs", "j", "restart"), True),
    ],
)
def test_mistakes_fail(validator, path, value):
    parent = EVERY_KEY
    for step in path[:-1]:
        parent = parent[step]
    config = replaced(EVERY_KEY, path[:-1], {**parent, path[-1]: value})
    assert not validator.is_valid(as_file(config))
