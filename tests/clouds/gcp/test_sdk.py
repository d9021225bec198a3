"""A user's own dynamic provider runs in our process, and must find Google's packages whole."""

import subprocess
import sys

import pytest

from tests.rigs.cloud_user import OWNER

pytestmark = pytest.mark.slow


def run(program):
    subprocess.run(
        [sys.executable, "-c", f"import gc; gc.disable()\n{program}"], check=True
    )  # imports are faster


def test_we_import_only_what_we_call_and_a_user_then_gets_the_whole_package(rig, user):
    user.launch()
    run(f"""
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
from gpufleet.clouds.gcp import sdk
from gpufleet.clouds.gcp.adapter import connect
from gpufleet.model.cloud import Account

cloud = connect(Account("gcp"))  # with only the environment to go by
assert "google.cloud.compute_v1" not in sys.modules
assert len(cloud.machines({rig.region!r}, {OWNER!r})) == 1
regions = cloud.regions()
assert "google.cloud.compute_v1.services.routers" not in sys.modules

from google.cloud import compute_v1
assert compute_v1.services.routers.pagers.ListPager and not hasattr(compute_v1.services, "typo")
with ThreadPoolExecutor(4) as pool:
    assert len(set(pool.map(lambda _: compute_v1.ZonesClient, range(4)))) == 1
assert all(getattr(compute_v1, name) for name in compute_v1.__all__) and not hasattr(compute_v1, "Typo")
assert compute_v1.RegionsClient is sdk.client_class("regions")
assert pickle.loads(pickle.dumps(compute_v1.Instance(name="a"))).name == "a"
client = compute_v1.RegionsClient(client_options={{"api_endpoint": {rig.url!r}}})
assert sorted(region.name for region in client.list(project=cloud.identity())) == regions == cloud.regions()

from google.cloud import tpu_v2
assert "Node" in dir(tpu_v2)
assert tpu_v2.Node(name="a").name == "a" and "TpuClient" in tpu_v2.__all__
""")


def test_a_package_that_a_user_imported_before_us_is_left_alone(rig):
    run(f"""
import sys
from google.cloud import compute_v1
before = dict(vars(compute_v1))

from gpufleet.clouds.gcp import sdk
from gpufleet.clouds.gcp.adapter import connect
from gpufleet.model.cloud import Account

assert connect(Account("gcp")).regions() == {sorted(rig.regions)!r}
assert sys.modules["google.cloud.compute_v1"] is compute_v1 and vars(compute_v1) == before
assert compute_v1.RegionsClient is sdk.client_class("regions")
""")
