"""The catalog and the search on the clouds that have upper-case regions, fixed disks or fewer abilities."""

from dataclasses import replace

import pytest
from gpuhunt._internal.models import AcceleratorVendor, CatalogItem, CPUArchitecture
from gpuhunt._internal.storage import dump

from gpufleet.clouds.catalog.fetch import load_catalog
from gpufleet.clouds.catalog.search import find_offers
from gpufleet.convert import desired_state_of
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.desired import CloudFleet
from gpufleet.model.offers import PriceRule
from gpufleet.model.placement import NodePool
from gpufleet.model.requirements import Filters, Requirements, Span
from gpufleet.planning.offers.filter import spec_mismatch
from gpufleet.planning.offers.prices import rule_warnings
from gpufleet.spec import load_stack_file
from tests.scheduler.build import job, plan


def row(name, location, price, gpus=1, memory=200.0, disk=None, spot=False, **more):
    return CatalogItem(
        provider="", instance_name=name, location=location, price=price, cpu=8 * gpus, memory=memory,
        gpu_count=gpus, gpu_name="H100", gpu_memory=80.0, gpu_vendor=AcceleratorVendor.NVIDIA, spot=spot,
        disk_size=disk, **more,
    )  # fmt: skip


ROWS = {
    "aws": [row("p5.4xlarge", "US-EAST-1", 9), row("p5.4xlarge", "us-east-1", 8, spot=True)],
    "lambdalabs": [
        row("gpu_1x_h100", "us-east-1", 3, memory=200 * 1.074, disk=512 * 1.074),
        row(
            "gpu_1x_gh200", "us-east-3", 4, memory=432 * 1.074, disk=4096 * 1.074,
            flags=["lambda-arm"], cpu_arch=CPUArchitecture.ARM,
        ),
    ],
    "verda": [row("1H100.80S.30V", "FIN-01", 2), row("1H100.80S.30V", "fin-03", 1, spot=True)],
    "runpod": [
        row("NVIDIA H100 PCIe", "EU-RO-1", 2.5, provider_data={"note": [1]}),
        row("NVIDIA H100 PCIe", "EU-RO-1", 5, gpus=2),
        row("NVIDIA H100 PCIe", "EU-RO-1", 1.5, spot=True),
        row("NVIDIA H100 PCIe", "CA", 0.5),
        row("NVIDIA H100 PCIe", "US-KS-2", 16, gpus=8, flags=["runpod-cluster"]),
    ],
}  # fmt: skip
ACCOUNTS = [Account(name) for name in ("aws", "lambda", "verda", "runpod")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A catalog as gpuhunt itself writes one."""
    folder = tmp_path_factory.mktemp("catalog")
    for name, rows in ROWS.items():
        dump(rows, str(folder / f"{name}.csv"))
    return folder


def search(folder, fleet, accounts=ACCOUNTS):
    catalog = load_catalog(
        [a.backend for a in accounts], folder, regions={a.backend: a.regions for a in accounts}
    )
    return find_offers(fleet, accounts, catalog, None, 0)


def test_each_region_is_spelled_as_its_cloud_does_and_only_what_can_be_bought_is_read(folder):
    offers = load_catalog([account.backend for account in ACCOUNTS], folder).offers
    assert {(offer.backend, offer.region, offer.zones) for offer in offers} == {
        ("aws", "us-east-1", None),
        ("lambda", "us-east-1", ("",)),
        ("lambda", "us-east-3", ("",)),
        ("verda", "FIN-01", ("",)),
        ("verda", "FIN-03", ("",)),
        ("runpod", "EU-RO-1", ("",)),
    }
    assert {offer.price: offer.flags for offer in offers if offer.flags} == {4: ("lambda-arm",)}
    assert {offer.price: offer.provider_data for offer in offers if offer.provider_data} == {
        2.5: '{"note": [1]}'
    }


def test_lambdas_sizes_are_those_of_its_machines(folder):
    shapes = [offer.shape for offer in load_catalog(["lambda"], folder).offers]
    assert [(s.memory_mib / 1024, s.disk_gb, s.arch) for s in shapes] == [
        (200, 512, "x86"),
        (432, 4096, "arm"),
    ]


def test_a_stack_may_write_regions_in_any_case_and_instance_types_with_spaces(folder, tmp_path):
    (tmp_path / "Pulumi.dev.yaml").write_text("""
config:
  gpufleet:backends:
    datacrunch: {regions: fin-01, image: {Fin-01: base}}
    lambda: {regions: [US-East-1]}
    runpod:
      regions: [eu-ro-1]
      prices: {regions: Eu-Ro-1, instance_types: nvidia h100 pcie, discount: 50%}
  gpufleet:volumes:
    data: {backend: Runpod, region: eu-ro-1, size: 10GB}
  gpufleet:fleets:
    any: {nodes: 0..1, regions: [Fin-01, US-EAST-1, eu-ro-1]}
    pods: {nodes: 0..1, instance_types: [NVIDIA H100 PCIe]}
    vms: {nodes: 0..1, backends: [verda], image: {fin-01: own}}
""")
    spec = load_stack_file(tmp_path / "Pulumi.dev.yaml")
    desired = desired_state_of(spec)
    everywhere, pods, vms = desired.cloud_fleets
    verda = next(account for account in desired.accounts if account.backend == "verda")
    assert not spec.warnings and desired.volumes[0].region == "EU-RO-1"
    assert (verda.image("FIN-01", {}), verda.image("FIN-01", vms.images)) == ("base", "own")
    found = search(folder, everywhere, desired.accounts).offers
    assert [(o.region, o.price) for o in found] == [
        ("EU-RO-1", 1.25), ("FIN-01", 2), ("EU-RO-1", 2.5), ("us-east-1", 3),
    ]  # fmt: skip
    assert [len(offer.shape.gpus) for offer in search(folder, pods, desired.accounts).offers] == [1, 2]


def test_one_price_for_every_number_of_gpus_gets_a_warning(folder):
    offers = load_catalog(["runpod", "verda"], folder).offers
    rules = (PriceRule(spot=False, price=2.0),)
    (warning,) = rule_warnings(Account("runpod", prices=rules), offers)
    assert "gives NVIDIA H100 PCIe one `price`, however many GPUs" in warning
    assert not list(rule_warnings(Account("verda", prices=rules), offers))


@pytest.mark.parametrize(
    ("terms", "backends", "reason"),
    [
        ({"cluster": True}, {"aws"}, "no clusters (runpod, lambda, verda)"),
        ({"filters": Filters(reservations=("cr-1",))}, {"aws"}, "no reservations"),
        ({"filters": Filters(zones=("us-east-1a",))}, {"aws"}, "no availability zones"),
        ({"filters": Filters(spot_policy="spot")}, {"aws", "verda"}, "no spot machines"),
        ({"shim": False}, {"aws", "lambda", "verda"}, "no machines for `shim: false`"),
        ({"images": {"*": "mine"}}, {"aws", "lambda", "verda"}, "no machine images"),
        ({"images": {"eu-ro-1": "mine"}}, {"aws", "lambda", "verda"}, "no machine images (runpod)"),
        ({"tags": {"team": "a"}}, {"aws", "lambda", "verda"}, "no tags (runpod)"),
        ({}, {"aws", "lambda", "verda", "runpod"}, "no spot machines (runpod)"),
    ],
)  # fmt: skip
def test_a_cloud_that_cannot_serve_the_fleet_is_left_out_with_the_reason(folder, terms, backends, reason):
    found = search(folder, CloudFleet("f", **terms))
    assert {offer.backend for offer in found.offers} == backends
    assert f"on a cloud that has {reason}" in found.explanation


def test_a_job_that_names_a_zone_gets_no_machine_on_a_cloud_that_has_none(folder):
    pool = NodePool("f", search(folder, CloudFleet("f", filters=Filters(backends=("verda",)))).offers)
    assert not plan([job("j", filters=Filters(zones=("us-east-1a",)))], pools=[pool]).purchases
    assert plan([job("j")], pools=[pool]).purchases


@pytest.mark.parametrize(
    ("disk", "offers"),
    [
        (300, [("lambda", 512), ("lambda", 4096), ("aws", 300)]),
        (600, [("lambda", 4096), ("aws", 600)]),
        (5000, [("aws", 5000)]),
    ],
)
def test_a_fixed_disk_does_not_grow_for_a_job(folder, disk, offers):
    fleet = CloudFleet("f", filters=Filters(backends=("aws", "lambda"), spot_policy="on-demand"))
    pool = NodePool("f", search(folder, fleet).offers)
    (purchase,) = plan([job("j", needs={"disk_gb": Span(disk)})], pools=[pool]).purchases
    assert [(o.backend, o.shape.disk_gb) for o in (purchase.offer, *purchase.fallbacks)] == offers


def test_a_node_with_a_fixed_disk_meets_its_fleets_spec_until_that_asks_for_more(folder):
    def fleet(disk):
        return CloudFleet(
            "f", requirements=Requirements(disk_gb=Span(disk)), filters=Filters(backends=("lambda",))
        )

    offer = replace(search(folder, fleet(200)).offers[0], in_stock=False)
    ref = Ref("lambda", offer.region, "", "id")
    machine = Machine(
        ref, "", "f", 0, "", offer.instance_type, offer.key, "running", "ubuntu", 0, disk_gb=512
    )
    assert spec_mismatch(fleet(512), offer, machine) is None
    assert spec_mismatch(fleet(513), offer, machine) == "it has too little disk"
    assert [offer.shape.disk_gb for offer in search(folder, fleet(513)).offers] == [4096]
