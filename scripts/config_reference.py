"""Writes docs/configuration.md from the models: python scripts/config_reference.py"""

from collections.abc import Callable, Iterable
from pathlib import Path

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.capabilities import Capabilities
from gpufleet.spec import config_size, job_outputs, matrix, yaml_file
from gpufleet.spec.backends import BACKEND_MODELS, BackendSpec, NetworkIds
from gpufleet.spec.base import Section
from gpufleet.spec.cloud_abilities import rents_vms
from gpufleet.spec.fleets import CLOUD_KEYS, IDENTITY_FIELDS, FleetSpec
from gpufleet.spec.job_parts import (
    FileSpec,
    FleetRef,
    InstanceRef,
    MountSpec,
    RegistryAuth,
)
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.parsers import MAX_NODES
from gpufleet.spec.ports import PortSpec
from gpufleet.spec.prices import PriceRuleSpec
from gpufleet.spec.provisioning import ProvisioningSpec, RetrySpec
from gpufleet.spec.repos import RepoSpec
from gpufleet.spec.resources import CpuSpec, GpuSpec, ResourcesSpec
from gpufleet.spec.ssh import HostSpec, JumpSpec, SshConfig
from gpufleet.spec.stack import StackKeys, TimeoutsSpec
from gpufleet.spec.utilization import UtilizationPolicySpec
from gpufleet.spec.volumes import VolumeSpec

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"


def table(model: type[Section], without: type[Section] = Section, prefix: str = "") -> str:
    """Returns a Markdown table of the model's keys, less those of `without`."""
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in sorted(model.model_fields.items(), key=lambda item: item[0] in IDENTITY_FIELDS):
        if name not in without.model_fields:
            default = (
                "required" if field.is_required() else format_default(field.json_schema_extra["written"])
            )
            rows.append(f"| `{prefix}{name}` | {default} | {field.description} |")
    return "\n".join(rows)


def format_default(default: object) -> str:
    """Returns a default as the table shows it. One word is a value, and anything longer is prose."""
    if default is None:
        return ""
    text = str(default).lower() if isinstance(default, bool) else str(default)
    return text if " " in text or "`" in text or text in ("all", "any", "detected") else f"`{text}`"


def cloud_tables() -> str:
    """Returns a table for each cloud that has keys of its own."""
    return "\n\n".join(
        f"`{name}` also has:\n\n{table(model, BackendSpec)}"
        for name, model in BACKEND_MODELS.items()
        if model.model_fields.keys() - BackendSpec.model_fields.keys()
    )


def abilities_table() -> str:
    """Returns a table of which clouds take the keys that not all do."""
    rows: dict[str, Callable[[Capabilities], object]] = {
        "`network`, `public_ips: false`, `ssh_cidrs`": lambda cloud: cloud.networks,
        "`kms_key`": lambda cloud: cloud.kms_key,
        "`tags`": lambda cloud: cloud.tags,
        "A backend's or a fleet's `image`, a backend's `user`, `shim: false`": rents_vms,
        "`placement: cluster`, and a job's `nodes` above 1": lambda cloud: cloud.clusters,
        "`reservation`": lambda cloud: cloud.reservations,
        "`spot_policy: spot`": lambda cloud: cloud.spot,
        "`availability_zones`, a volume's `availability_zone`": lambda cloud: cloud.zones,
        "Volumes": lambda cloud: cloud.volumes,
        "A volume's `iops`": lambda cloud: cloud.volume_rule.iops,
        "A volume's `multi_attach`": lambda cloud: cloud.volume_rule.multi_attach,
        "A volume's `encrypted: true`": lambda cloud: cloud.volume_rule.encryption,
        "A volume's `force_detach`": lambda cloud: cloud.volumes == "attached",
        "A volume's `tags`": lambda cloud: cloud.volume_rule.tags,
    }
    lines = ["| Key | Clouds |", "|---|---|"]
    for keys, is_able in rows.items():
        lines.append(f"| {keys} | {code(name for name in CLOUDS if is_able(capabilities(name)))} |")
    return "\n".join(lines)


def aliases() -> str:
    return " ".join(
        f"`{alias}` means `{name}`, here and wherever else a backend is named."
        for name in CLOUDS
        for alias in capabilities(name).aliases
    )


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    return f"""\
<!-- Written by scripts/config_reference.py. Edit that script or the models, then run it. -->

# Configuration

A stack is declared under `config:` in its `Pulumi.<stack>.yaml`. `gpufleet validate FILE` lists every error in
one, and `gpufleet schema` prints a JSON Schema for editors.

```yaml
config:
  gpufleet:backends:
    aws: {{regions: [us-west-2]}}
  gpufleet:budget: 40
  gpufleet:fleets:
    pool:
      nodes: 0..4
      resources: {{gpu: "L40S:1..4"}}
      blocks: auto
  gpufleet:volumes:
    corpus: {{backend: aws, region: us-west-2, size: 500GB}}
  gpufleet:jobs:
    embed:
      image: pytorch/pytorch
      commands: [python embed.py]
      resources: {{gpu: 1}}
      volumes: ["corpus:/corpus"]
```

## Top level

{table(StackKeys, prefix="gpufleet:")}

A relative path starts from the file that holds it. A key with no value is the same as no key. In a filter such
as `regions`, no key allows anything and `[]` allows nothing.

### `timeouts`

{table(TimeoutsSpec)}

## Forms

| Form | Examples | Notes |
|---|---|---|
| Name | `train-2` | Up to 41 lower-case letters, digits and hyphens, starting with a letter |
| Range | `4`, `2..8`, `2..`, `..8`, `{{min: 2, max: 8}}` | One number is exact |
| Size | `512MB`, `24GB`, `1.5TiB`, `100` | A bare number is GB. Units step by 1024, with or without the `i`. Each end of a range has its own unit. |
| Duration | `90`, `45s`, `1h30m`, `3d`, `2w` | A bare number is seconds |
| Switch | `true`, `false`, `yes`, `no`, `on`, `off` | |
| List | `[a, b]`, `a` | One item needs no brackets |
| Tags | `{{team: vision}}` | Whatever [the cloud allows](company-rules.md#tags), on one line |

Any number may be quoted. Quote text that looks like a number or a date: Pulumi turns `3.10` into `3.1` and
`010` into `8`. `validate` warns where that would change a variable, a secret, a tag, a command or a
job's output. In a [`matrix`](#matrix) it is an error.

### References

| Reference | Allowed in | Gives |
|---|---|---|
| `${{{{ secrets.NAME }}}}` | `env`, `registry_auth`, `ssh_key`, `host_key` | An entry of `gpufleet:secrets` |
| `${{{{ env.NAME }}}}` | `env`, `registry_auth`, `default_image`, and a job's `image` and `revision` | A variable of the shell that runs `pulumi`. It is an error if unset, except to `gpufleet validate` and `gpufleet plan`, which don't read it. |
| `${{{{ dstack.node_rank }}}}` | A mount's volume name | The rank, from 0 |

Write `$${{{{` for a literal `${{{{`. Set a secret with `pulumi config set --secret --path gpufleet:secrets.NAME`.

No other key expands a reference. One that takes free text, such as `working_dir`, keeps it as written and warns. In
the rest it is an error.

## Backends

`gpufleet:backends` has an entry, which may be empty, for each cloud in use: {code(CLOUDS)}.
{aliases()}
Credentials are never written in it.

{table(BackendSpec)}

`image`, `user`, `network`, `public_ips`, `kms_key`, `startup_script` and the nodes' identity act at launch, so
an edit leaves nodes [outdated](capacity.md#outdated-nodes).

{cloud_tables()}

The existing ids of one region in `network`:

{table(NetworkIds)}

One rule in `prices`:

{table(PriceRuleSpec)}

### What each cloud takes

{abilities_table()}

On another cloud, such a key of a backend or a volume is an error. That of a fleet or a job is an error if none
of its clouds takes it. Otherwise the offers of the clouds that don't are left out.

## Fleets

A fleet has exactly one of `nodes`, `ssh_config` and `local: true`. It also takes the
[keys shared with jobs](#keys-of-fleets-and-jobs). Only a cloud fleet takes {code(CLOUD_KEYS)}.

{table(FleetSpec, ProvisioningSpec)}

### `ssh_config`

{table(SshConfig)}

A host and a `proxy_jump` have these keys. A jump host inherits nothing from the fleet.

{table(JumpSpec)}

A host also has:

{table(HostSpec, JumpSpec)}

## Volumes

A volume needs `size` or `volume_id`.

{table(VolumeSpec)}

## Jobs

A task needs `commands` or `image`. It also takes the [keys shared with fleets](#keys-of-fleets-and-jobs). In its
`backends`, SSH hosts are `remote` and this machine is `local`.

{table(JobSpec, ProvisioningSpec)}

### What starts a job again

| A change to | Effect |
|---|---|
| `type`, `commands`, `init`, `image` or the `default_image` in its place, `python` and `nvcc` where they take effect, `entrypoint`, `shell`, `user`, `working_dir`, `privileged`, `env` as written, `resources`, `nodes`, `ports`, `volumes`, the paths in `files` and `repos`, a repo's `url` (but for its login), `branch` and `hash`, `revision`, and the variables that `image` and `revision` refer to | The job starts again |
| The value behind a reference or a bare `NAME` in `env`, the contents of files, and every other key | Applies at its next start |

Another spelling of the same value, such as `1024GB` for `1TB`, is no change. A `secure:` value in the map
form of `env` counts as a reference.

### `matrix`

```yaml
config:
  gpufleet:jobs:
    prep: {{commands: [python prep.py]}}
    sweep:
      after: prep
      matrix: {{LR: [0.001, "1e-4"], SEED: 1..20}}
      outputs: [model.pt, metrics/]
      commands: [python train.py --lr $LR --seed $SEED]
```

Each variable has a list of values, or a range of whole numbers that includes both ends. From Python, a tuple or a
`range` works too. The job has one *member* for each combination, which gets its values as environment variables. A
variable can't also be in the job's `env`.

A member is named by its values, as in `sweep/LR=1e-4,SEED=3`. So adding or removing a value leaves the other members
alone, and adding or removing a variable replaces them all. `renamed_from` renames every member. In a name, characters
other than letters, digits and `_.-+:@` are percent-encoded, and a long name ends in a hash.

| Value | The job gets |
|---|---|
| Quoted, or any in an included file | The text as typed |
| `0.1`, `42`, `true`, `no`, `8:40` in a stack file | The text as typed |
| `0.10`, `1.0`, `1e-4`, `0.00001`, `010`, `True`, `2024-01-02`, or a number from 2^63 up, in a stack file | An error that says to quote it, since Pulumi would change it |
| `null` | An error. Write `"null"` or `""`. |
| A Python number or bool | Its shortest form: `1.0` gives `1`, `1e-4` gives `0.0001` and `True` gives `true` |
| A `secure:` value, a secret Output or a `${{{{ … }}}}` reference | An error, since names are not secret. A matrix within a secret Output counts as secret. |
| An Output that a preview can't know | An error |
| Two that are equal, or differ only in case | An error, since each member needs a folder of its own in `gpufleet pull` |

Quote such values before you run `pulumi config set`, which writes the stack file again with its own spellings.

### `after`

It takes the names under which jobs are declared, in the stack file or an included one, or in the same `Scheduler`. A
matrix's name stands for all its members. An unknown name, a member's name, a cycle and a job with `restart: always` are
errors.

### A job's `outputs`

Each is a file or folder within the job's working directory, and `.` is all of it. Paths are literal: `*` and `?` are
errors, and no variable is expanded.

### `restart`

With `always`, `max_duration` and `utilization_policy` are errors, and `retry` matters only for `no-capacity`.

### `utilization_policy`

[GPU utilisation](utilization.md#ending-a-job-that-does-not-use-its-gpus) says how it acts.

{table(UtilizationPolicySpec)}

### A mount in `volumes`

{table(MountSpec)}

### A port

`8080` and `"*:8080"` take any free port of the host, and `"80:8080"` takes port 80, on all of the host's addresses.
`"127.0.0.1:80:8080"` and `"127.0.0.1::8080"` do the same on that address alone. See [Ports](ports.md).

{table(PortSpec)}

### An entry of `files`

{table(FileSpec)}

### An entry of `repos`

[Files and repos](files.md) says what is sent.

{table(RepoSpec)}

### `registry_auth`

{table(RegistryAuth)}

### An entry of `fleets`

A name, or:

{table(FleetRef)}

### An entry of `instances`

A node's name or hostname, or:

{table(InstanceRef)}

## Keys of fleets and jobs

{table(ProvisioningSpec)}

[Renaming a fleet or a job](capacity.md#renaming-a-fleet-or-a-job) has the rules of `renamed_from`.

### `resources`

A fleet with no `resources` has no minimums. Otherwise, and for every job, these defaults apply.

{table(ResourcesSpec)}

`cpu` as a map:

{table(CpuSpec)}

`gpu` as a map:

{table(GpuSpec)}

### `retry`

{table(RetrySpec)}

## Limits

| What | Limit |
|---|---|
| A file | {yaml_file.MAX_BYTES >> 20} MiB, and one YAML document |
| A file with its aliases expanded | {yaml_file.MAX_VALUES:,} values and {yaml_file.MAX_CHARACTERS >> 20} MiB |
| All of `config:`, on Linux | {config_size.MAX_BYTES:,} bytes as Pulumi encodes it |
| Nesting | {yaml_file.MAX_DEPTH} levels |
| `nodes` | {MAX_NODES:,} |
| A `matrix` | {matrix.MAX_MEMBERS:,} members, {matrix.MAX_VARIABLES} variables, and {matrix.MAX_VALUE_LENGTH:,} characters in a value |
| All matrices of a stack or a `Scheduler` | {matrix.MAX_STACK_MEMBERS:,} members |
| A job's `outputs` | {job_outputs.MAX_OUTPUTS} paths of {job_outputs.MAX_OUTPUT_LENGTH:,} characters |

Pulumi passes all of `config:` to the program in one environment variable, as JSON within JSON. Past Linux's limit the
program never starts, and `pulumi up` says "argument list too long". `gpufleet validate` and `gpufleet plan` give the
size of such a file, less its encrypted values. The contents of `gpufleet:include` files don't count, nor do jobs that a
[Python program](python.md) declares.
"""  # noqa: E501


if __name__ == "__main__":
    PAGE.write_text(page())
