"""The emulator's check against Runpod's OpenAPI file can fail, for requests and for replies."""

import pytest

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.runpod.api import Api
from tests.rigs.cloud import Reply
from tests.rigs.runpod.spec import find_spec

pytestmark = pytest.mark.skipif(not find_spec(), reason="$GPUFLEET_DATA has no spec of Runpod's")

POD = {"name": "a", "image": "b", "gpu": {"id": "NVIDIA L4"}}


@pytest.mark.parametrize(
    ("method", "path", "body", "query", "said"),
    [
        ("POST", "/pods", POD | {"imageName": "b"}, None, "imageName"),
        ("POST", "/pods", POD | {"gpu": {"id": "NVIDIA L4", "minRam": 1}}, None, "minRam"),
        ("POST", "/pods", POD | {"env": {"A": 1}}, None, "env.A"),
        ("PATCH", "/network-volumes/v1", {}, None, "non-empty"),
        ("GET", "/catalog/gpus", None, {"product": "PODS"}, "PODS"),
        ("GET", "/pods", None, {"page": 2}, "no parameter page"),
        ("GET", "/volumes", None, None, "no such operation"),
    ],
)
def test_a_request_that_breaks_it_fails_the_test(rig, method, path, body, query, said):
    with pytest.raises(CloudError, match="422"):
        Api(rig.clock).rest.call(method, path, body, query)
    with pytest.raises(AssertionError, match=said):
        rig.check_spec()


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Reply.json({"pods": [{"id": "p1"}]}), "'status' is a required property"),
        (Reply.json({"pods": []}, 202), "no status 202"),
        (Reply.json({"error": "no"}, 400), "no content of the type application/json"),
    ],
)
def test_a_reply_that_breaks_it_fails_the_test(rig, cloud, monkeypatch, reply, said):
    monkeypatch.setattr(rig, "list_pods", lambda request: reply)
    with pytest.raises(CloudError, match="broke the spec"):
        cloud.machines(rig.region, None)
    with pytest.raises(AssertionError, match=said):
        rig.check_spec()
