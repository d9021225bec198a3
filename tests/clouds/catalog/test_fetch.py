import functools
import http.server
import threading
import zipfile

import pytest

from gpufleet.clouds.catalog.fetch import load_any_catalog, load_catalog
from gpufleet.errors import GpufleetError
from tests.rigs.memory_cloud import FakeClock

HEADER = (
    "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags,"
    "cpu_arch,provider_data\n"
)
AWS = HEADER + "g9.big,eu-far-1,1.5,8,32.0,2,L4,24.0,False,,nvidia,,arm,{}\n"
GCP = HEADER + (
    "a9,far-east1-b,9,8,32,8,B200,180,False,,nvidia,gcp-a4,x86,{}\n"
    "a9,far-east1-a,9,8,32,8,B200,180,False,,nvidia,gcp-a4,x86,{}\n"
    "a9,far-east1-c,10,8,32,8,B200,180,False,,nvidia,gcp-a4,x86,{}\n"
    "a9,far-west1-a,7,8,32,8,B200,180,False,,nvidia,gcp-dws-calendar-mode gcp-a4,x86,{}\n"
    "g9,far-east1-a,2,8,32,1,L4,24,False,,nvidia,gcp-g4-preview,x86,{}\n"
    "v6e-8,far-east1-a,5,180,1440,1,tpu-v6e-8,256,True,,,,x86,{}\n"
    "v6e-16,far-east1-a,9,180,1440,1,v6e-16,512,True,,google,,x86,{}\n"
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("GPUHUNT_CATALOG_DIR", raising=False)


def load(folder, text, backend="aws", **more):
    (folder / f"{backend}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_catalog([backend], folder, **more).offers


def test_a_row_becomes_an_offer(tmp_path):
    (offer,) = load(tmp_path, AWS)
    assert (offer.region, offer.price, offer.spot, offer.zones) == ("eu-far-1", 1.5, False, None)
    assert (offer.shape.cpus, offer.shape.memory_mib, offer.shape.arch) == (8, 32768, "arm")
    assert [(gpu.name, gpu.memory_mib, gpu.index) for gpu in offer.shape.gpus] == [
        ("L4", 24576, 0),
        ("L4", 24576, 1),
    ]


def test_zones_merge_and_flags_and_tpus_are_understood(tmp_path):
    offers = load(tmp_path, GCP, "gcp")
    assert [(o.instance_type, o.region, o.price, o.zones, o.reservation_only) for o in offers] == [
        ("a9", "far-east1", 9, ("far-east1-a", "far-east1-b"), False),
        ("a9", "far-east1", 10, ("far-east1-c",), False),
        ("a9", "far-west1", 7, ("far-west1-a",), True),
        ("v6e-8", "far-east1", 5, ("far-east1-a",), False),
    ]
    assert (offers[-1].shape.gpus[0].vendor, offers[-1].shape.gpus[0].name) == ("google", "v6e-8")
    assert load(tmp_path, GCP, "gcp", regions={"gcp": ["far-west1"]}) == (offers[2],)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + AWS.replace("\n", "\r\n"),
        "\n" + AWS + "\n,,,,,,,,,,,,,\n",
        AWS.replace(",", " , "),
        AWS.replace("False", "FALSE").replace(",8,", ",8.0,").replace("price", "Price"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, AWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the header lacks instance_name"),
        (AWS.replace(",", ";"), "separated by commas; this one starts with 'instance_name;"),
        (AWS.replace("1.5", "$1.5"), "line 2: price is '$1.5'"),
        (AWS.replace("1.5", "nan"), "line 2: price is 'nan'"),
        (AWS.replace("1.5", "1,5"), "line 2: the row has 15 cells, but the header has 14"),
        (AWS.replace("False", "maybe"), "spot is 'maybe'; write one of true, false"),
        (AWS.replace(",2,", ",2000000000,"), "the limit is 1024"),
        (AWS.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    with pytest.raises(GpufleetError, match=r"aws\.csv") as caught:
        load(tmp_path, text)
    assert message in str(caught.value)


def test_a_missing_file_or_folder_is_named(tmp_path, monkeypatch):
    with pytest.raises(GpufleetError, match="is not a folder"):
        load_catalog(["aws"], tmp_path / "absent")
    monkeypatch.setenv("GPUHUNT_CATALOG_DIR", str(tmp_path))
    with pytest.raises(GpufleetError, match=r"has no gcp\.csv"):
        load_catalog(["gcp"])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves gpuhunt's layout on loopback. Publishing None takes the catalog away."""
    root = tmp_path / "mirror"
    root.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("GPUHUNT_CATALOG_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def put(text, name="aws"):
        (root / name / "7").mkdir(parents=True, exist_ok=True)
        (root / name / "version").write_text("7\n")
        (root / name / "7/catalog.zip").unlink(missing_ok=True)
        if text is not None:
            with zipfile.ZipFile(root / name / "7/catalog.zip", "w") as archive:
                archive.writestr(f"{name}.csv", text)

    yield put
    server.shutdown()
    server.server_close()


def test_a_mirror_may_lack_a_cloud_that_nobody_named(publish):
    with pytest.raises(GpufleetError, match="Cannot get the verda price catalog"):
        load_any_catalog(["verda", "lambda"], None)
    publish(AWS, "lambdalabs")
    catalog = load_any_catalog(["verda", "lambda"], None)
    assert [offer.backend for offer in catalog.offers] == ["lambda"]
    assert [note.partition(" (")[0] for note in catalog.notes] == ["Cannot get the verda price catalog"]


def test_the_published_catalog_is_cached_refreshed_and_survives_an_outage(publish):
    clock = FakeClock()

    def price_and_notes():
        catalog = load_catalog(["aws"], clock=clock)
        return catalog.offers[0].price, [note.partition(":")[0] for note in catalog.notes]

    with pytest.raises(GpufleetError, match=r"none is cached. Set gpufleet:catalog"):
        price_and_notes()
    publish(AWS)
    assert price_and_notes() == (1.5, [])
    publish(AWS.replace("1.5", "2.5"))
    assert price_and_notes() == (1.5, [])
    clock.sleep(86400)
    assert price_and_notes() == (2.5, [])
    clock.sleep(3 * 86400)
    for broken in (None, "<html>"):
        publish(broken)
        assert price_and_notes() == (2.5, ["The aws prices are 3 days old"])
