import json

import pytest

from tests.rigs.aws import AwsRig

HEADER = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot\n"
FILES = {
    "aws.csv": "tiny,eu-far-1,0.01,1,0.5,0,,,False\n"
    "p9,eu-far-1,40,96,1024,8,H100,80,False\n"
    "p9,eu-far-1,16,96,1024,8,H100,80,True\n"
    "g6.xlarge,us-east-1,1,4,4,1,L4,22.5,False\n",
    "gcp.csv": "a9,far-east1-a,10,24,256,1,H100,80,False\n",
}


@pytest.fixture
def offers(tmp_path, gpufleet):
    for name, rows in FILES.items():
        (tmp_path / name).write_text(HEADER + rows)

    def run(*args, status=0):
        output = gpufleet("offers", "--catalog", tmp_path, *args)
        assert output.status == status, output.err
        return output

    return run


@pytest.mark.parametrize(
    ("args", "prices"),
    [
        ("", [0.01, 1, 10, 16, 40]),
        ("--gpu h100:8", [16, 40]),
        ("--gpu 24GB", [1]),
        ("--gpu H100 --on-demand", [10, 40]),
        ("--spot", [16]),
        ("-b GCP", [10]),
        ("-r far-east1,US-east-1 --max-price 10", [1, 10]),
        ("--limit 1", [0.01, 1, 10, 16, 40]),
    ],
)
def test_filters(offers, args, prices):
    assert [row["price"] for row in json.loads(offers("--json", *args.split()).out)] == prices


def test_the_table_is_plain_when_piped_and_says_what_it_cut(offers):
    output = offers("--gpu", "1..", "--limit", "2")
    assert output.out.splitlines() == [
        "BACKEND  REGION     INSTANCE   CPUS  MEMORY  GPU        COUNT  SPOT  $/HOUR",
        "aws      us-east-1  g6.xlarge  4     4GB     L4:24GB    1      no    1.0000",
        "gcp      far-east1  a9         24    256GB   H100:80GB  1      no    10.0000",
    ]
    assert "2 of 4 rows" in output.err


def test_groups_have_price_ranges(offers):
    assert [line.split() for line in offers("--gpu", "H100", "--group-by", "gpu").out.splitlines()] == [
        ["GPU", "OFFERS", "KINDS", "$/HOUR", "$/GPU-HOUR"],
        ["H100:80GB", "3", "on-demand,spot", "10.0000..40.0000", "2.0000..10.0000"],
    ]
    rows = json.loads(offers("--group-by", "count,region", "--json").out)
    assert [(row["gpu_count"], row["region"], row["max_price"]) for row in rows] == [
        (0, "eu-far-1", 0.01),
        (1, "us-east-1", 1),
        (1, "far-east1", 10),
        (8, "eu-far-1", 40),
    ]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("--gpu B200", 1, "5 offers: 4 have the wrong GPU (H100, L4), 1 has no GPU"),
        ("--gpu H100:L4", 2, "gives the name twice"),
        ("--group-by colour", 2, "'colour' is not one of gpu, count, backend, region"),
        ("--backend azure", 1, "has no azure.csv"),
        ("--reservation mine", 2, "add --backend"),
    ],
)
def test_errors_are_explained(offers, args, status, message):
    assert message in offers(*args.split(), status=status).err


@pytest.mark.slow
def test_a_reservation_shows_its_free_slots(offers, monkeypatch):
    with AwsRig() as rig:
        for name, value in rig.env().items():
            monkeypatch.setenv(name, value)
        held = rig.add_reservation(count=3, used_by_others=1)
        assert offers("--reservation", held.id).out.split()[-2:] == [held.id, "2/3"]
        assert "was not found" in offers("--reservation", "cr-0", status=1).err
