"""`gpufleet init --from-dstack`. Each project that it writes here must pass `validate` and `plan`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from gpufleet.clouds.catalog import fetch
from gpufleet.convert.references import Resolver
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import CLOUDS
from gpufleet.spec import SpecError, load_stack_file
from pulumi_gpufleet.cli.support.from_dstack import finding

HEADER = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor"
CATALOG = {
    "aws": [
        "m5.large,us-east-1,0.1,2,8,0,,,False,,",
        "g6.xlarge,us-east-1,1,4,16,1,L4,24,False,,nvidia",
        "g6.xlarge,us-east-1,0.5,4,16,1,L4,24,True,,nvidia",
        "g6.xlarge,eu-west-1,1.5,4,16,1,L4,24,False,,nvidia",
        "p5.48xlarge,us-east-1,50,192,2048,8,H100,80,False,,nvidia",
    ],
    "gcp": [
        "g2-standard-4,europe-west4-a,2,4,16,1,L4,24,False,,nvidia",
        "a2-highgpu-1g,europe-west4-a,4,12,85,1,A100,40,False,,nvidia",
    ],
    "lambdalabs": ["gpu_1x_a10,us-west-1,0.75,30,215,1,A10,24,False,1503,nvidia"],
    "runpod": ["NVIDIA A40,EU-SE-1,0.4,9,50,1,A40,48,False,,nvidia"],
    "verda": ["1L40S.20V,FIN-01,0.9,20,60,1,L40S,48,False,,nvidia"],
}
SMALL = {"cpu": "1..", "memory": "128MB.."}
LAB = {"type": "fleet", "name": "lab", "ssh_config": {"user": "me", "hosts": ["a.invalid", "b.invalid"]}}


def task(gpu="L4", **keys):
    return {"type": "task", "commands": ["true"], "resources": {"gpu": gpu}, **keys}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))


class Made(NamedTuple):
    config: dict
    out: str

    def about(self, name):
        """Returns the notes that the report has under a file's name."""
        lines = self.out.partition(f"\n  {name}\n")[2].splitlines()
        return "\n".join(lines[: next((i for i, line in enumerate(lines) if line[:4] != "    "), None)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write({tmp_path / f"prices/{cloud}.csv": "\n".join([HEADER, *rows]) for cloud, rows in CATALOG.items()})
    monkeypatch.setenv("GPUHUNT_CATALOG_DIR", str(tmp_path / "prices"))
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")


@pytest.fixture
def init(gpufleet):
    def run(files, *args, project=None):
        write(files)
        before = {name: Path(name).read_bytes() for name in files}
        ran = gpufleet("init", *filter(None, [project]), "--from-dstack", *args)
        assert ran.status == 0, ran.out + ran.err
        assert before == {name: Path(name).read_bytes() for name in files}
        stack_file = Path(project or ".", "Pulumi.dev.yaml")
        for command in ("validate", "plan"):
            checked = gpufleet(command, stack_file)
            assert checked.status == 0, checked.out + checked.err
        config = yaml.safe_load(stack_file.read_text())["config"]
        return Made({key.removeprefix("gpufleet:"): value for key, value in config.items()}, ran.out)

    return run


def test_jobs_with_no_fleet_get_bounded_ones_and_the_report_says_what_starts(init, gpufleet):
    made = init(
        {
            ".dstack.yml": {"type": "dev-environment", "name": "box", "resources": {"gpu": "L4"}},
            "dist.dstack.yml": task("H100:8", nodes=2),
            "train.dstack.yaml": task(),
        }
    )
    assert made.config == {
        "outputs": "summary",
        "default_image": "dstack",
        "backends": {"aws": {}},
        "budget": 204,
        "include": [".dstack.yml", "dist.dstack.yml", "train.dstack.yaml"],
        "fleets": {
            "pool": {"nodes": "0..2", "idle_duration": "10m"},
            "ranks": {"nodes": "0..3", "placement": "cluster", "idle_duration": "10m"},
        },
    }
    assert "dev environment box, on aws us-east-1 g6.xlarge (L4:1, $1.00/h), until you stop it" in made.out
    assert "task dist, on 2 of aws us-east-1 p5.48xlarge" in made.out and "about $102.00/h" in made.out
    assert "put a # before its line" in made.out and "Left out" not in made.out
    assert "$102.00/h. Busy blocks: 4 of 4. Jobs: 3 assigned." in gpufleet("plan", "Pulumi.dev.yaml").out
    assert "  pulumi up\n  gpufleet logs --follow dist\n  ssh box\n  pulumi destroy\n" in made.out
    assert Path("requirements.txt").read_text().startswith("pulumi-gpufleet[aws]")


def test_many_jobs_share_a_few_nodes(init):
    made = init({f"{name}.dstack.yml": task() for name in "abcde"})
    assert made.config["fleets"]["pool"]["nodes"] == "0..4" and "e will wait for room" in made.out


def test_with_no_network_each_catalog_is_tried_once_and_nothing_is_written(gpufleet, monkeypatch):
    tried = []

    def download(mirror, backend, *_):
        tried.append(backend)
        raise GpufleetError("timed out")

    monkeypatch.setattr(fetch, "_download", download)
    write({f"{name}.dstack.yml": task() for name in "abc"})
    ran = gpufleet("init", "--from-dstack", GPUHUNT_CATALOG_DIR="", XDG_CACHE_HOME=os.path.abspath("cache"))
    assert ran.status == 1 and "GPUHUNT_CATALOG_DIR" in ran.err and len(os.listdir()) == 3
    assert tried == [*CLOUDS, "aws"]  # the last is for the error


def test_only_a_job_that_no_included_fleet_could_run_gets_a_fleet_and_a_cloud(init):
    pool = {"type": "fleet", "nodes": "0..1", "backends": ["aws", "vultr"], "resources": {"gpu": "L4"}}
    made = init({"pool.dstack.yml": pool, "small.dstack.yml": task(), "large.dstack.yml": task("A100")})
    assert list(made.config["fleets"]) == ["pool2"] and "fleet pool2, added for large:" in made.out
    assert list(made.config["backends"]) == ["aws", "gcp"] and "credentials for aws and gcp" in made.out
    assert "vultr" in made.about("pool.dstack.yml") and "3 days" in made.about("pool.dstack.yml")


@pytest.mark.parametrize(
    ("keys", "clouds"),
    [
        ({"backends": ["runpod", "aws", "gcp", "azure"]}, ["aws"]),
        ({"regions": ["europe-west4"]}, ["gcp"]),
        ({"gpu": "A100"}, ["gcp"]),
    ],
)
def test_the_stack_has_no_more_clouds_than_it_needs(init, keys, clouds):
    assert list(init({"a.dstack.yml": task(), "b.dstack.yml": task(**keys)}).config["backends"]) == clouds


@pytest.mark.parametrize(
    ("gpu", "written", "cloud"),
    [("A10", "lambda", "lambda"), ("A40", "runpod", "runpod"), ("L40S", "datacrunch", "verda")],
)
def test_a_gpu_cloud_is_chosen_by_name_or_by_its_gpu_and_needs_no_extra(init, gpu, written, cloud):
    made = init({"named.dstack.yml": task(gpu, backends=[written]), "any.dstack.yml": task(gpu)})
    assert list(made.config["backends"]) == [cloud] and len(made.config["include"]) == 2
    assert f"task named, on {cloud} " in made.out
    assert Path("requirements.txt").read_text().startswith(("pulumi-gpufleet @", "pulumi-gpufleet=="))


@pytest.mark.parametrize(
    ("keys", "cloud"),
    [
        ({"backends": ["runpod", "aws"]}, "aws"),
        ({"backends": ["runpod", "lambda"], "privileged": True}, "lambda"),
    ],
)
def test_a_job_that_names_several_clouds_gets_one_that_runs_it_and_can_switch_off(init, keys, cloud):
    made = init({"a.dstack.yml": task("24GB..", **keys)})
    assert list(made.config["backends"]) == [cloud] and made.config["include"] == ["a.dstack.yml"]


def test_a_runpod_volume_is_included_with_its_job(init):
    volume = {"type": "volume", "name": "data", "backend": "runpod", "region": "EU-SE-1", "size": "100GB"}
    made = init({"data.dstack.yml": volume, "a.dstack.yml": task("A40", volumes=["data:/data"])})
    assert list(made.config["backends"]) == ["runpod"] and len(made.config["include"]) == 2


def test_no_cloud_is_added_for_a_cluster_that_it_cannot_make(init):
    files = {
        "named.dstack.yml": task("A10", nodes=2, backends=["lambda"]),
        "any.dstack.yml": task("A10", nodes=2),
    }
    made = init({"a.dstack.yml": task(), **files})
    assert list(made.config["backends"]) == ["aws"] and made.config["include"] == ["a.dstack.yml"]
    assert "lambda has no clusters" in made.about("named.dstack.yml")


def test_included_ssh_hosts_need_no_cloud_or_catalog(init, monkeypatch):
    monkeypatch.setenv("GPUHUNT_CATALOG_DIR", "missing")
    made = init({"lab.dstack.yml": LAB, "a.dstack.yml": task("H200")})
    assert made.config.keys() == {"outputs", "default_image", "include"} and "on fleet lab" in made.out


def test_ssh_hosts_that_are_no_cluster_get_no_multi_node_job(init):
    made = init({"lab.dstack.yml": LAB, "a.dstack.yml": task(nodes=2), "b.dstack.yml": task("H100:8")})
    assert list(made.config["fleets"]) == ["ranks"] and "task b, on fleet lab" in made.out
    assert "about $2.00/h" in made.out and "will wait" not in made.out


def test_each_file_that_cannot_run_is_left_out_with_what_to_write(init):
    files = {
        "broken.dstack.yml": ("type: task\n\tcommands: [x]", "Indent with spaces"),
        "empty.dstack.yml": ("", "type: is missing"),
        "gateway.dstack.yml": ({"type": "gateway"}, "gpufleet forward"),
        "groups.dstack.yml": ({"type": "task", "groups": [{"nodes": 1}]}, "DSTACK_NODE_RANK"),
        "later.dstack.yml": (task(after=["rare"]), '"rare" is not one of the stack\'s jobs'),
        "mounts.dstack.yml": (task(volumes=["data:/data"]), "volume_id of dstack's disk"),
        "other.dstack.yml": (task(backends=["lium"]), "as an SSH fleet"),
        "rare-fleet.dstack.yml": ({"type": "fleet", "nodes": 1, "resources": {"gpu": "B200"}}, "buy nothing"),
        "rare.dstack.yml": (task("B200"), "have the wrong GPU"),
        "reuse.dstack.yml": (task(creation_policy="reuse"), "remove creation_policy"),
        "serve.dstack.yml": ({"type": "service", "port": 80}, "restart: always"),
        "v2/train.dstack.yml": (task(), "Write name: v2-train in it"),
    }
    # The first file with a name can't run, so it doesn't keep the name from the second.
    others = {"a.dstack.yml": task("B200", name="train"), "train.dstack.yml": task()}
    made = init({name: content for name, (content, _) in files.items()} | others)
    assert made.config["include"] == ["train.dstack.yml"]
    for name, (_, advice) in files.items():
        assert advice in made.about(name) and f"# - {name}\n" in Path("Pulumi.dev.yaml").read_text()


def test_a_service_runs_once_the_keys_that_its_message_names_are_gone(init):
    keys = "port gateway strip_prefix model https auth scaling rate_limits probes replicas"
    service = task(type="service", **dict.fromkeys(keys.split(), 1))
    message = init({"a.dstack.yml": task(), "chat.dstack.yml": service}).about("chat.dstack.yml")
    removed = re.findall(r"\w+", re.search(r"Remove (.*?)\.", message)[1])
    mended = {key: value for key, value in service.items() if key not in removed}
    mended |= yaml.safe_load("\n".join(re.findall(r"`(.*?)`", message.partition("Remove")[0])))
    assert init({"new/chat.dstack.yml": mended}, project="new").config["include"] == ["chat.dstack.yml"]


def test_nothing_is_written_if_no_file_can_run(gpufleet):
    assert "There is no *.dstack.yml" in gpufleet("init", "--from-dstack").err
    assert "typo.yml does not exist" in gpufleet("init", "--from-dstack", "typo.yml").err
    write({"serve.dstack.yml": {"type": "service"}})
    ran = gpufleet("init", "--from-dstack")
    assert ran.status == 1 and "restart: always" in ran.out and os.listdir() == ["serve.dstack.yml"]
    assert gpufleet("init", "lab", "serve.dstack.yml").status == 2
    assert "after --from-dstack" in gpufleet("init", "serve.dstack.yml", "--from-dstack").err


def test_every_path_after_the_option_is_read_and_none_is_written_in(init):
    names = ["jobs/a.dstack.yml", ".dstack/b.yml", "../elsewhere/c.yml"]
    made = init(dict.fromkeys(names, task()), "--stack", "dev", "jobs", ".dstack", names[2])
    assert made.config["include"] == names and os.listdir("jobs") == ["a.dstack.yml"]


def test_a_fleet_of_the_server_gets_a_new_one_and_a_volume_a_new_disk(init):
    volume = {"type": "volume", "backend": "gcp", "region": "europe-west4", "size": "20GB"}
    made = init({"a.dstack.yml": task(fleets=["team"], volumes=["data:/data"]), "data.dstack.yml": volume})
    assert list(made.config["fleets"]) == ["team"] and list(made.config["backends"]) == ["gcp"]
    assert "declares team" in made.about("a.dstack.yml") and "empty disk" in made.about("data.dstack.yml")


def test_a_job_that_may_now_run_on_spot_is_told(init):
    made = init({"cheap.dstack.yml": task(spot_policy="spot"), "safe.dstack.yml": task()})
    assert made.config["fleets"]["pool"]["spot_policy"] == "auto"
    assert "spot_policy: on-demand" in made.about("safe.dstack.yml") and not made.about("cheap.dstack.yml")


def test_secrets_and_variables_are_asked_for_and_a_deploy_needs_them(init, gpufleet, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("KEPT", "the user's")
    login = {"username": "${{ env.WHO }}", "password": "${{ secrets.123 }}"}
    env = ["HF_TOKEN", "KEPT", "WHO=me", "KEY=${{ secrets.wandb }}"]
    made = init({"a.dstack.yml": task(image="i:${{ env.TAG }}", registry_auth=login, env=env)})
    commands = [shlex.split(line, comments=True) for line in made.out.splitlines() if "# for a" in line]
    assert "# keep KEPT exported" in made.out and [words[-1] for words in commands if words] == [
        "gpufleet:secrets.123", "gpufleet:secrets.wandb", "HF_TOKEN=...", "TAG=...",
    ]  # fmt: skip
    assert "warning: secrets.wandb: is not set yet" in gpufleet("validate", "Pulumi.dev.yaml").out
    spec = load_stack_file("Pulumi.dev.yaml")
    resolver = Resolver(spec, {"HF_TOKEN": "x", "KEPT": "x"})
    resolver.env(spec.jobs["a"].env, spec.origins["jobs", "a"])
    with pytest.raises(SpecError, match="the secret wandb is not set yet"):
        resolver.finish()


def test_the_default_profile_goes_to_the_added_fleet(init):
    default = {"default": True, "regions": ["eu-west-1"], "max_price": 2, "max_duration": "1h", "tags": 5}
    made = init({".dstack/profiles.yml": {"profiles": [{"name": "big"}, default]}, "a.dstack.yml": task()})
    assert made.config["fleets"]["pool"].items() >= {"max_price": 2}.items() and "eu-west-1 g6" in made.out
    assert all(word in made.about(".dstack/profiles.yml") for word in ("max_duration:", "tags:", '"big"'))


def test_a_jobs_own_key_beats_the_profiles(init):
    profiles = {"profiles": [{"default": True, "regions": ["eu-west-1"]}]}
    files = {"a.dstack.yml": task(), "b.dstack.yml": task(regions=["us-east-1"])}
    made = init({".dstack/profiles.yaml": profiles, **files})
    assert made.config["include"] == list(files)
    assert "regions: not carried over to a." in made.about(".dstack/profiles.yaml")


def test_this_machine_takes_the_jobs_that_fit_it(init):
    files = {"a.dstack.yml": task(resources=SMALL), "b.dstack.yml": task(resources=SMALL, nodes=2)}
    made = init(files, "--kind", "local")
    assert made.config["fleets"] == {"here": {"blocks": "flexible", "local": True}}
    assert "backends" not in made.config and "2 whole hosts" in made.about("b.dstack.yml")


def test_ssh_hosts_are_as_many_as_the_largest_job_needs(init):
    files = {"a.dstack.yml": task(nodes=3, fleets=["rack"]), "b.dstack.yml": task(regions=["us-east-1"])}
    made = init(files, "--kind", "ssh")
    rack = made.config["fleets"]["rack"]
    assert rack["placement"] == "cluster" and len(rack["ssh_config"]["hosts"]) == 3
    assert "put your hosts in" in made.out and "another region" in made.about("b.dstack.yml")


def test_files_are_found_as_people_name_them(init):
    subprocess.run(["git", "init", "--quiet"], check=True)
    wanted = ["dstack.yml", ".dstack/run.yml", "a/b/c.dstack.yaml"]
    skipped = [
        "env/x.dstack.yml",
        "node_modules/x.dstack.yml",
        "out/x.dstack.yml",
        "mine.dstack.yml",
        "ci.yml",
    ]
    others = {"env/pyvenv.cfg": "", ".gitignore": "out/\nmine*", ".dstack/server.yml": {"projects": []}}
    made = init({name: task(name=f"job{n}") for n, name in enumerate([*wanted, *skipped])} | others)
    assert made.config["include"] == wanted and "Left out" not in made.out
    assert "git ignores them: mine.dstack.yml." in made.out


@pytest.mark.parametrize(("limit", "message"), [("MAX_FILES", "than 1 dstack"), ("MAX_FOLDERS", "1 folders")])
def test_the_search_has_limits(gpufleet, monkeypatch, limit, message):
    write({"a.dstack.yml": task(), "b/b.dstack.yml": task()})
    monkeypatch.setattr(finding, limit, 1)
    assert message in gpufleet("init", "--from-dstack").err


def test_odd_file_names_stay_text(init):
    names = ["1e3", "~", "a: b #c.yml", "*[é]'\".yml", "$(x) ${y}.yml", "null"]
    files = {name: task(name=f"job{n}", tags={"a": "b"}) for n, name in enumerate(names)}
    made = init({**files, "two\nlines.yml": task()}, *names, "two\nlines.yml", f"./{names[0]}")
    jobs = load_stack_file("Pulumi.dev.yaml").jobs
    assert len(jobs) == len(names) and all(made.about(name) for name in made.config["include"])
    assert "Rename it" in made.about("two lines.yml")


def test_the_codes_own_environment_is_left_alone(init):
    files = {"jobs/a.dstack.yml": task(repos=[".."]), "jobs/b.dstack.yml": task(commands=["python ./run.py"])}
    made = init({**files, "pyproject.toml": "", "run.py": ""})
    assert not os.path.lexists(".venv") and not os.path.lexists("requirements.txt")
    assert yaml.safe_load(Path("Pulumi.yaml").read_text())["runtime"]["options"]["virtualenv"] == sys.prefix
    assert 'write repos: [".."]' in made.about("jobs/b.dstack.yml") and not made.about("jobs/a.dstack.yml")


def test_an_ignore_file_of_the_users_gets_its_lines_asked_for_before_the_first_up(init):
    before_up = init({"a.dstack.yml": task(), ".dstackignore": "data\n"}).out.partition("  pulumi up\n")[0]
    assert "add to .dstackignore, to keep them off hosts: /Pulumi.*.yaml /.venv" in before_up


def test_a_folder_with_a_program_is_refused_with_a_command_that_works(gpufleet, init):
    files = {"my code/__main__.py": "mine", "my code/a.dstack.yml": task(files=["__main__.py"])}
    write(files)
    ran = gpufleet("init", "my code", "--from-dstack")
    assert ran.status == 1 and sorted(os.listdir("my code")) == ["__main__.py", "a.dstack.yml"]
    project, option, *places = shlex.split(ran.err.partition("gpufleet init")[2])
    assert (project, option) == ("my code/my-code-fleet", "--from-dstack")
    made = init(files, *places, project=project)
    assert made.config["include"] == ["../a.dstack.yml"] and not made.about("../a.dstack.yml")
