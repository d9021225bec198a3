import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.model.codec import decode
from gpufleet.model.hardware import Gpu
from gpufleet.shim import claims, commands, devices, gpu_parsers, health, inventory, kernel, process_parsers
from gpufleet.shim.errors import Refusal
from gpufleet.shim.folder import Folder
from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLDER


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A shim's folder, which is also all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return Folder(tmp_path)


def check(folder):
    return health.history_with_check(folder, inventory.take(folder), may_sudo=False)[-1]


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 NVL", "H100NVL"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("Tesla T4", "T4"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA A10-24Q", "A10"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA RTX A6000", "A6000"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000"),
    ],
)
def test_nvidia_names_are_the_catalogs(product, name):
    assert gpu_parsers.nvidia_name(product) == name


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("vendor", "expected"),
    [
        ("nvidia", [("H100", 81559)] * 4),
        ("amd", [("MI300X", 196592)] * 4),
        ("intel", [("Gaudi2", 98304)] * 4),
        ("tenstorrent", [("n300", 24576)] * 4),
        ("google", [("v5litepod-4", 65536)]),
    ],
)
def test_each_vendor_is_found_through_its_tool(folder, vendor, expected, plain):
    FakeGpus(folder.path, 4, vendor, plain=plain)
    gpus, error, _ = inventory.take(folder)
    assert not error
    assert [(gpu["vendor"], gpu["index"]) for gpu in gpus] == [(vendor, n) for n in range(len(expected))]
    assert [(gpu["name"], gpu["memory_mib"]) for gpu in gpus] == expected


def test_a_tool_that_prints_the_same_whatever_is_asked_is_healthy(folder):
    tool = folder.path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho 'NVIDIA GB10, [N/A], GPU-a, 1.2'; echo 'NVIDIA GB10, [N/A], GPU-b, 1.2'\n"
    )
    tool.chmod(0o755)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert [(gpu["uuid"], gpu["memory_mib"]) for gpu in inventory.take(folder).gpus] == [
        ("GPU-a", memory),
        ("GPU-b", memory),
    ]
    assert check(folder)["level"] == "healthy"


@pytest.mark.parametrize(
    "line",
    [
        "NVIDIA L4, 23034",
        "NVIDIA L4, 23034 MiB, GPU-{n}",
        "NVIDIA L4, 23034, GPU-{n}, 580.65, 0, 0, 0, 0",
        "NVIDIA L4, 23034, GPU-{n}, 580.65, N/A, N/A, N/A, N/A",
        "NVIDIA L4, 23034, GPU-{n}, 580.65, {n}, 00000000:3{n}:00.0, 8.9",
    ],
)
def test_a_tool_that_knows_only_some_fields_is_healthy(folder, line):
    tool = folder.path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line.format(n=n)}'\n" for n in range(2)))
    tool.chmod(0o755)
    found = [(gpu["index"], gpu["name"], gpu["memory_mib"]) for gpu in inventory.take(folder).gpus]
    assert found == [(0, "L4", 23034), (1, "L4", 23034)]
    assert check(folder)["level"] == "healthy"


def test_an_eight_gpu_topology_with_escape_codes_and_network_cards():
    names = [*(f"GPU{n}" for n in range(8)), "NIC0", "NIC1", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]
    lines = ["\t\x1b[4m" + "\t".join(names) + "\x1b[0m"]
    for n in range(8):
        links = [" X " if peer == n else "NV18" for peer in range(8)]
        lines.append("\t".join([f"GPU{n}", *links, "PIX", "SYS", "0-47,96-143", str(n // 4), "", "N/A"]))
    lines += ["\t".join(["NIC0", *["SYS"] * 8, " X ", "SYS"]), "", "Legend:", "  X    = Self"]
    expected = {n: {"numa_node": n // 4, "island": 0} for n in range(8)}
    assert gpu_parsers.nvidia_topology("\n".join(lines)) == expected


def test_a_topology_that_came_too_late_is_asked_for_again(folder, monkeypatch):
    FakeGpus(folder.path, 2, islands=1)
    run, late = commands.run, commands.Result(commands.TIMED_OUT, b"", "")
    with monkeypatch.context() as patch:
        patch.setattr(commands, "run", lambda argv, limit: late if "topo" in argv else run(argv, limit))
        inventory.remember(folder, inventory.take(folder))
    assert [gpu["island"] for gpu in inventory.take(folder).gpus] == [0, 0]


def test_a_gpu_on_the_bus_has_one_holder_even_within_a_stack(monkeypatch, tmp_path):
    read = kernel.read
    monkeypatch.setattr(kernel, "read", lambda path: "0x10de" if path.endswith("/vendor") else read(path))
    gpus = [{"vendor": "nvidia", "index": 0, "uuid": str(tmp_path), "bus": "0000:3b:00.0"}]
    held = claims.take(gpus, "stack")
    assert [claim.gpu for claim in claims.claimed(gpus, ["stack"])] == [0]
    with pytest.raises(Refusal, match="GPU 0 is held"):
        claims.take(gpus, "stack")
    claims.release(held)


def test_docker_is_told_the_device_nodes_so_that_a_systemd_reload_keeps_them(monkeypatch):
    details = {"/proc/driver/nvidia/gpus/0000:3b:00.0/information": "IRQ: \t 7\nDevice Minor: \t 5"}
    monkeypatch.setattr(kernel, "read", details.get)
    monkeypatch.setattr(os.path, "exists", {"/dev/nvidiactl", "/dev/nvidia1", "/dev/nvidia5"}.__contains__)
    gpus = [{"vendor": "nvidia", "index": 1, "uuid": "GPU-a", "bus": "0000:3b:00.0"}]
    assert devices.container_options(gpus, "docker")[1:3] == [
        "--device=/dev/nvidiactl",
        "--device=/dev/nvidia5",
    ]


def test_islands_and_numa_nodes_come_from_the_topology(folder):
    FakeGpus(folder.path, 4, islands=2)
    gpus = inventory.take(folder).gpus
    assert [(gpu["island"], gpu["numa_node"]) for gpu in gpus] == [(0, 0), (0, 0), (2, 1), (2, 1)]
    assert gpus[0]["compute_capability"] == [9, 0]


@pytest.mark.parametrize(
    ("fault", "level", "reason"),
    [
        (lambda gpus: gpus.fail(), "failure", "0 of 2 GPUs are visible: nvidia-smi failed: Failed to init"),
        (lambda gpus: gpus.lose_gpu(), "failure", "GPU 1 is no longer visible"),
        (lambda gpus: gpus.ecc_error(1), "failure", "GPU 1 has uncorrected ECC errors"),
        (lambda gpus: gpus.remap(1), "warning", "GPU 1 needs a reset"),
        (lambda gpus: gpus.remap(failed=True), "failure", "GPU 0 failed to remap"),
        (lambda gpus: gpus.xid(79, 1), "failure", "GPU 1 logged Xid 79"),
        (lambda gpus: gpus.xid(63), "warning", "Xid 63"),
        (lambda gpus: gpus.xid(31), "healthy", ""),
        (lambda gpus: gpus.xid(79, 7), "healthy", ""),
        (lambda gpus: gpus.dcgm("Healthy"), "healthy", ""),
        (lambda gpus: gpus.dcgm("Warning"), "warning", "DCGM reports a warning in: PCIe"),
        (lambda gpus: gpus.dcgm("Failure"), "failure", "DCGM reports a failure"),
    ],
)
def test_faults_change_the_health_but_not_the_facts(folder, fault, level, reason):
    gpus = FakeGpus(folder.path, 2)
    inventory.remember(folder, inventory.take(folder))
    fault(gpus)
    found = check(folder)
    assert found["level"] == level and reason in found["reason"]
    assert [gpu["uuid"] for gpu in inventory.take(folder).gpus] == gpus.uuids


def test_a_hung_tool_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(inventory, "LIST_SECONDS", 0.1)
    FakeGpus(folder.path).hang()
    assert check(folder)["reason"] == "nvidia-smi failed: no answer in 0.1 s"


def test_a_gpu_image_on_a_machine_with_no_gpu_is_healthy(folder, monkeypatch):
    monkeypatch.setattr("gpufleet.shim.kernel.pci_devices", lambda vendor: [])
    FakeGpus(folder.path).fail(
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
    )
    assert inventory.take(folder) == ([], "", "")


def test_history_keeps_changes_only_and_is_bounded(folder):
    for number in range(2 * health.HISTORY + 20):
        health.record(folder, inventory.Inventory([], f"fault {number // 2}"), may_sudo=False)
    reasons = [entry["reason"] for entry in json.loads(folder.health.read_text())]
    assert reasons == [f"fault {number}" for number in range(10, health.HISTORY + 10)]


@pytest.mark.slow
def test_a_fault_between_operations_is_in_the_history(new_host):
    host = new_host()
    gpus = FakeGpus(host.bin)
    gpus.xid(48)
    assert host.install(HOLDER).facts.shape.gpus[1] == Gpu(
        "nvidia", "H100", 81559, 1, gpus.uuids[1], compute_capability=(9, 0)
    )
    wait_until((host.state / "health.json").exists, "the daemon's check")
    gpus.heal()
    assert [entry.level for entry in host.observe().health_history] == ["failure", "healthy"]


@pytest.mark.parametrize(
    ("vendor", "image", "expected", "option"),
    [
        ("nvidia", None, {"CUDA_VISIBLE_DEVICES": "1,3"}, "--device=nvidia.com/gpu=GPU-"),
        ("amd", None, {"ROCR_VISIBLE_DEVICES": "1,3", "HIP_VISIBLE_DEVICES": "0,1"}, "--device=/dev/kfd"),
        ("amd", "rocm", {"ROCR_VISIBLE_DEVICES": "0,1"}, "pci-00fe:13:00.0-render"),
        ("intel", "gaudi", {"HABANA_VISIBLE_DEVICES": "1,3"}, "--runtime=habana"),
        ("tenstorrent", None, {"TT_VISIBLE_DEVICES": "1,3"}, "--device=/dev/tenstorrent/3"),
    ],
)
def test_a_job_sees_its_own_devices(folder, vendor, image, expected, option):
    FakeGpus(folder.path, 4, vendor)
    inventory.remember(folder, inventory.take(folder))
    gpus = inventory.last_seen(folder).gpus[1::2]
    spec = {"gpus": gpus, "program": {"image": image, "privileged": False, "env": {}}}
    assert expected.items() <= devices.visibility(devices.as_of_now(folder, spec)).items()
    assert option in " ".join(devices.container_options(gpus, "podman"))
    hidden = devices.visibility(devices.as_of_now(folder, {**spec, "gpus": []}))
    assert {hidden[name] for name in expected} <= {"", "none"}


PIECES = [
    *(
        "NVIDIA L4",
        "HL-225",
        "23034",
        "[N/A]",
        "GPU-1",
        "0000:3B:00.0",
        "9.0",
        "²",
        "-1",
        "9" * 5000,
        "GPU0",
        "GPU1",
    ),
    *(", ", ", ", ", ", "\n", "\t", " X ", "NV4", "{", "[", "\0", "/dev/vfio/0 | TPU v9 chip"),
    *("NVRM: Xid (PCI:0000:3b:00): ", "79", "Overall Health | Failure"),
]
junk = st.sampled_from(
    [None, True, -1, 1.5, 1e99, "", " ", "N/A", "n300 R", "n300 L", "MI300X", 7, [], [[]], {}, {"value": 9}]
)
amd_entries = st.builds(
    lambda *v: {
        "gpu": v[0],
        "asic": {"market_name": v[1], "asic_serial": v[2]},
        "vram": {"size": v[3]},
        "bus": v[4],
    },
    *[junk] * 5,
)
chips = st.fixed_dictionaries(
    {"board_info": st.dictionaries(st.sampled_from(["board_type", "board_id", "bus_id"]), junk)}
)
documents = st.lists(amd_entries | chips | junk, max_size=4).map(json.dumps)
garbled = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join) | documents


@pytest.mark.slow
@given(garbled, st.integers(0, 300))
def test_garbled_output_gives_valid_records_or_none(whole, cut):
    for text in (whole, whole[:cut]):
        parsers = (gpu_parsers.amd, gpu_parsers.gaudi, gpu_parsers.tenstorrent, gpu_parsers.tpu_info)
        for found in (gpu_parsers.nvidia(text, 1), *(parse(text) for parse in parsers)):
            gpus = decode(json.dumps(found), tuple[Gpu, ...])
            assert len({gpu.index for gpu in gpus}) == len(gpus)
            assert all(gpu.name.isprintable() and gpu.memory_mib >= 0 for gpu in gpus)
        topology = gpu_parsers.nvidia_topology(text)
        assert all(entry["island"] in (None, *topology) for entry in topology.values())
        known = [{"vendor": "nvidia", "index": 0, "uuid": "GPU-1", "bus": None}]
        findings = [
            *health.parse_xids(text, known),
            *health.parse_remaps(text, known),
            *health.parse_dcgm(text, known),
        ]
        assert {finding.level for finding in findings} <= {"warning", "failure"}
        assert all(each["memory_mib"] >= 0 for s in gpu_parsers.nvidia_slices(text).values() for each in s)
        lists = (process_parsers.nvidia, process_parsers.nvidia_with_slices, process_parsers.amd)
        assert all(each.memory_mib >= 0 for parse in (*lists, process_parsers.gaudi) for each in parse(text))
