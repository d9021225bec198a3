"""Stack files and dstack files, as people save them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gpufleet.convert import desired_state_of, programs_of
from gpufleet.model.backends import CLOUDS, canonical
from gpufleet.spec import UNKNOWN, SpecError, check_file, load_stack_file, parse_stack
from gpufleet.spec.yaml_file import MAX_BYTES, read_yaml
from tests.spec.stacks import SAMPLES

FULL = (SAMPLES / "Pulumi.full.yaml").read_text()


@pytest.fixture
def stack_file(tmp_path):
    shutil.copy(SAMPLES / "pool.dstack.yml", tmp_path)

    def write(content):
        path = tmp_path / "Pulumi.test.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def meaning(spec):
    return desired_state_of(spec), programs_of(spec, {}, spec.base_dir)


def test_the_sample():
    wants, programs = meaning(load_stack_file(SAMPLES / "Pulumi.full.yaml"))
    assert [(fleet.name, fleet.idle_duration) for fleet in wants.cloud_fleets] == [
        ("big", None),
        ("pool", 1800),
    ]
    assert (wants.jobs[0].requirements.cpus.min, wants.jobs[0].requirements.memory_mib.min) == (1, 24576)
    assert programs["embed"].env == {
        "TOKEN": "plain-for-the-test",
        "RATE": "0.5",
        "CACHE": "off",
        "SLOT": "8:40",
    }


@pytest.mark.parametrize(
    "content",
    [FULL.encode("utf-8-sig"), FULL.encode("utf-16"), FULL.replace("\n", "\r\n"), f"---\n{FULL}---\n"],
    ids=["bom", "utf-16", "crlf", "markers"],
)
def test_other_ways_to_save_it(stack_file, content):
    assert meaning(load_stack_file(stack_file(content))) == meaning(load_stack_file(stack_file(FULL)))


@pytest.mark.slow
def test_pulumi_reads_the_same(stack_file, tmp_path):
    words = (
        "no on True 010 08 0o10 0x1f 0b11 1_000 1e3 3.10 1.0 .5 +5 2.. 2024-01-02 2024-01-02T03:04:05Z '010'"
    )
    words += " 12345678901234567 123456789012345678901234 0.00001 !!str&1.50"
    words += " 2024-1-2&3:04:05 2024-01-02t03:04:05.50Z 2024-01-02T03:04:05+01:23 2024-01-02T03:04:05"
    env = "".join(f"        V{i}: {word.replace('&', ' ')}\n" for i, word in enumerate(words.split()))
    environ = {
        **os.environ,
        "PULUMI_BACKEND_URL": tmp_path.as_uri(),
        "PULUMI_HOME": str(tmp_path / "home"),
        "PULUMI_CONFIG_PASSPHRASE": "test",
    }

    def pulumi(*args):
        return subprocess.run(
            ["pulumi", *args], cwd=tmp_path, env=environ, check=True, capture_output=True
        ).stdout

    (tmp_path / "Pulumi.yaml").write_text("name: test\nruntime: python\n")
    pulumi("stack", "init", "test")
    salt = (tmp_path / "Pulumi.test.yaml").read_text()
    path = stack_file(salt + FULL.replace("        RATE", env + "        RATE"))
    handed = json.loads(pulumi("config", "--json"))
    config = {key.split(":")[1]: item["value"] for key, item in handed.items() if key.startswith("gpufleet:")}
    assert meaning(parse_stack(config, tmp_path)) == meaning(load_stack_file(path))


def test_text_that_pulumi_would_change(stack_file, tmp_path):
    (tmp_path / "t.yml").write_text("type: task\nimage: i\nenv: {V: 3.10}")
    path = stack_file(
        "config:\n  gpufleet:include: t.yml\n  gpufleet:jobs:\n    j: {image: i, env: {V: 3.10}}"
    )
    spec = load_stack_file(path)
    assert {name: runs.env["V"] for name, runs in meaning(spec)[1].items()} == {"j": "3.1", "t": "3.10"}
    assert "line 4: jobs.j.env.V: Pulumi reads" in spec.warnings[0]


def test_an_environment_may_declare_the_rest(stack_file):
    content = "config:\n  gpufleet:jobs:\n    j: {image: i, env: ['A=${{ secrets.A }}']}\n"
    assert len(check_file(stack_file(content))[0]) == 1
    assert check_file(stack_file(content + "environment: [team/keys]"))[0] == []


def test_encrypted_values(stack_file):
    content = FULL.replace("plain-for-the-test", "{secure: v1}").replace("RATE: 0.5", "RATE: {secure: v1}")
    spec = load_stack_file(stack_file(content))
    assert meaning(spec)[1]["embed"].env["TOKEN"] == UNKNOWN
    assert meaning(spec)[1]["embed"].env["RATE"] == UNKNOWN


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
TALL = "a0: &a0 []\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 40))
REFUSED = {
    "line 3: duplicate key gpufleet:budget, first on line 2": "config:\n" + "  gpufleet:budget: 1\n" * 2,
    "1,000,000 values": BOMB,
    "64 MiB": f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]",
    "line 32: values are nested": TALL,
    "line 1: values are nested": "[" * 500,
    "larger than 8 MiB": "#" * (MAX_BYTES + 1),
    "no earlier anchor": "config: &a {x: *a}",
    "not tabs": "config:\n\tgpufleet:budget: 1",
    "line 2: invalid": "config:\n  # caf\xe9 au lait\n".encode("latin-1"),
    "line 2: a no-break space": "config:\n  gpufleet:budget:\xa01",
    "takes for a tag": "config: !secret x",
    "used as a key": "config: {{ a }}",
    "merges only maps": "config: {<<: 1}",
    "2 YAML documents": "config: {}\n---\nconfig: {}",
    "is empty": "# nothing\n",
    "Did you mean config?": "confg: {}",
    "outside `config:`": "config:\ngpufleet:fleets: {}",
    "Write gpufleet:fleets": "config:\n  fleets: {}",
    "Did you mean jobs?": "config:\n  gpufleet:job: {}",
    "already declared at fleets.pool": FULL.replace("desk:", "pool:"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused_files(stack_file, words):
    path = stack_file(REFUSED[words])
    with pytest.raises(SpecError, match=re.escape(words)):
        load_stack_file(path)
    (error,) = check_file(path)[0]
    assert words in error


def test_a_syntax_error_does_not_quote_its_line(stack_file):
    (error,) = check_file(stack_file("config:\n  gpufleet:secrets:\n    A: hunter2: x\n"))[0]
    assert error.startswith("line 3")
    assert "hunter2" not in error


def test_other_dstack_types_are_named(tmp_path):
    (tmp_path / "s.yml").write_text("type: service\nport: 80")
    assert '"service" is a dstack type' in check_file(tmp_path / "s.yml")[0][0]


def dstack_files():
    data = os.environ.get("GPUFLEET_DATA")
    published = sorted(Path(data, "dstack-yaml").iterdir()) if data else []
    return [*sorted(SAMPLES.glob("*.dstack.yml")), *published]


def test_dstack_files_are_accepted_unless_they_need_another_backend():
    for path in dstack_files():
        content, _ = read_yaml(path, "")
        lacking = [
            name
            for name in content.get("backends", [content.get("backend", "aws")])
            if canonical(name) not in CLOUDS
        ]
        errors, _ = check_file(path)
        if lacking:
            assert any(f'"{lacking[0]}" is a backend that' in error for error in errors), path
        elif content["type"] == "volume" and "resources" in content:  # dstack refuses this too
            assert errors[0].startswith("resources: unknown key"), path
        else:
            assert errors == [], path


@pytest.mark.slow
def test_a_large_stack(stack_file):
    hosts = "".join(f"          - {{hostname: h{i}, blocks: auto}}\n" for i in range(1213))
    job = "{commands: [run], fleets: [f], resources: {gpu: 'T4,P100:1', cpu: 4.., memory: 16GB..}}"
    jobs = "".join(f"    j{i}: {job}\n" for i in range(6000))
    fleets = f"  gpufleet:fleets:\n    f:\n      ssh_config:\n        hosts:\n{hosts}"
    wants = desired_state_of(load_stack_file(stack_file(f"config:\n{fleets}  gpufleet:jobs:\n{jobs}")))
    assert (len(wants.host_fleets[0].hosts), len(wants.jobs)) == (1213, 6000)
