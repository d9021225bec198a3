"""`gpufleet init` writes a new Pulumi project."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gpufleet.errors import GpufleetError
from gpufleet.model.backends import DEFAULT_CLOUD, capabilities

PROGRAM = "import pulumi_gpufleet\n\npulumi_gpufleet.from_config()\n"
PACKAGE = "pulumi-gpufleet"
VENV = ".venv"  # where the workflows in ci/ install it
# In a folder with one of these, VENV and requirements.txt belong to the user's code. A `uv sync` there would
# empty a linked environment.
_OWN_PYTHON_PROJECT = ("requirements.txt", "pyproject.toml", "setup.py", "Pipfile", VENV)
# A job that uploads the project's folder has no use for the encrypted secrets, or for a link to this machine.
_NOT_UPLOADED = f"/Pulumi.*.yaml\n/{VENV}\n"


class Kind(str, Enum):
    local = "local"
    ssh = "ssh"
    cloud = "cloud"


class Command(TyperCommand):
    """Takes every path after --from-dstack for a FILE, so that only one before it is the FOLDER."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--from-dstack" in args:
            before = self.make_parser(ctx).parse_args(args[: args.index("--from-dstack")])[0]
            if not isinstance(before.get("folder"), str):
                args = [os.curdir, *args]
        return super().parse_args(ctx, args)


def command(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="It is made if missing.")] = Path(),
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="After --from-dstack: its files, or folders to search."),
    ] = None,
    kind: Annotated[
        Kind,
        typer.Option(
            case_sensitive=False,
            help="This machine, your SSH hosts, or a cloud.",
            show_default="local; with --from-dstack, cloud",
        ),
    ] = Kind.local,
    stack: Annotated[str, typer.Option("--stack", "-s", metavar="NAME", help="The stack's name.")] = "dev",
    from_dstack: Annotated[
        bool, typer.Option("--from-dstack", help="Run dstack files: each FILE, or else those in FOLDER.")
    ] = False,
) -> None:
    """Write a Pulumi project with one fleet and one job, or with your dstack files. No file is overwritten.

    The project runs in the Python that this command is installed in, and fits the CI workflows.

    With --from-dstack it adds a fleet of that --kind for the jobs that have none, says what `pulumi up` will
    start, and lists what it could not carry over. Your files stay as they are.

    \b
    Examples:
      gpufleet init lab --kind ssh
      gpufleet init --from-dstack train.dstack.yml
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", stack, re.ASCII):
        raise typer.BadParameter("use letters, digits, dots, hyphens and underscores.", param_hint="--stack")
    if from_dstack:
        source = context.get_parameter_source("kind")
        _init_from_dstack(
            folder, files or [], Kind.cloud if source and source.name == "DEFAULT" else kind, stack
        )
    elif files:
        raise typer.BadParameter("name one folder, or add --from-dstack.", param_hint="FOLDER")
    else:
        _init_from_template(folder, kind, stack)


def _init_from_template(folder: Path, kind: Kind, stack: str) -> None:
    _check_is_free(folder, stack, "Name another folder.")
    text = (Path(__file__).with_name("templates") / f"{kind.value}.yaml").read_text("utf-8")
    clouds = [DEFAULT_CLOUD] if kind is Kind.cloud else []
    written, notes = _write_project(folder, {_stack_file(stack): text}, clouds)
    print(f"Wrote {', '.join(written)}. Next:\n")
    steps = _next_steps(
        folder,
        stack,
        clouds,
        example_hosts=kind is Kind.ssh,
        remote=kind is not Kind.local,
        looks=["gpufleet logs hello"],
    )
    for step in (*steps, *notes):
        print(f"  {step}")


def _init_from_dstack(folder: Path, places: list[Path], kind: Kind, stack: str) -> None:
    from pulumi_gpufleet.cli.support.from_dstack import report
    from pulumi_gpufleet.cli.support.from_dstack.conversion import convert
    from pulumi_gpufleet.cli.support.from_dstack.differences import differences
    from pulumi_gpufleet.cli.support.from_dstack.files import read_files
    from pulumi_gpufleet.cli.support.from_dstack.finding import find_files
    from pulumi_gpufleet.cli.support.from_dstack.profile import read_profile
    from pulumi_gpufleet.cli.support.from_dstack.stack_text import stack_text
    from pulumi_gpufleet.tables import printable

    if os.path.isfile(folder):
        raise typer.BadParameter("it is a file. Name files after --from-dstack.", param_hint="FOLDER")
    places, home = places or [folder], Path(os.path.realpath(folder))
    # A project is named after its folder, and Pulumi takes two of one name for the same one.
    apart = ["gpufleet", "init", folder / f"{_project_name(home)}-fleet", "--from-dstack", *places]
    _check_is_free(
        folder, stack, f"Give the project its own folder: {printable(shlex.join(map(str, apart)))}"
    )
    found = find_files(places)
    profile = read_profile([*(place if place.is_dir() else Path() for place in places), folder])
    conversion = convert(read_files(found.files, home), home, kind.value, profile)
    if not conversion.included:
        print(*map(printable, report.left_out(conversion)), sep="\n")
        raise GpufleetError("No file can run as it is, so nothing was written. Mend one, and run this again.")
    different = differences(conversion, home)  # while the folder holds only the user's files

    clouds = list(conversion.config["backends"])
    files, settings = {_stack_file(stack): stack_text(conversion)}, report.settings(conversion)
    if os.path.lexists(folder / ".dstackignore"):
        settings.append(f"# add to .dstackignore, to keep them off hosts: {' '.join(_NOT_UPLOADED.split())}")
    else:
        files[".dstackignore"] = _NOT_UPLOADED
    has_own_python = any(os.path.lexists(folder / name) for name in _OWN_PYTHON_PROJECT)
    written, notes = _write_project(folder, files, clouds, for_ci=not has_own_python)
    steps = _next_steps(
        folder,
        stack,
        clouds,
        example_hosts=kind is Kind.ssh and bool(conversion.added),
        remote=kind is not Kind.local or bool(clouds),
        settings=settings,
        looks=report.first_look(conversion),
    )
    print(f"Wrote {', '.join(written)}{printable(f' in {folder}') * (folder != Path())}.\n")
    lines = report.report(conversion, home / _stack_file(stack), different, found.ignored)
    print(*map(printable, [*lines, "Next:", "", *(f"  {step}" for step in (*steps, *notes))]), sep="\n")


def _stack_file(stack: str) -> str:
    return f"Pulumi.{stack}.yaml"


def _check_is_free(folder: Path, stack: str, advice: str) -> None:
    """Raises if the folder has a file that the project needs the name of."""
    names = ("Pulumi.yaml", "__main__.py", _stack_file(stack), "Pulumi.yml", f"Pulumi.{stack}.yml")
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise GpufleetError(f"{folder} has {', '.join(taken)} already. {advice}")


def _write_project(
    folder: Path, own_files: Mapping[str, str], clouds: Sequence[str], *, for_ci: bool = True
) -> tuple[list[str], list[str]]:
    """Writes the project. Returns the names of its files, and a note on each that was left as it is."""
    venv, requirement = _virtualenv(folder, may_link=for_ci), _requirement(clouds)
    ci_files = (
        {"requirements.txt": f"{requirement}\n", ".gitignore": f"{VENV}\n__pycache__\n"} if for_ci else {}
    )
    files = {
        "Pulumi.yaml": _project_file(Path(os.path.abspath(folder)), venv),
        "__main__.py": PROGRAM,
        **own_files,
    }
    notes = []
    for name, text in ci_files.items():
        if os.path.lexists(folder / name):
            notes.append(f"# for CI, make sure that {name} has: {text.splitlines()[0]}")
        else:
            files[name] = text
    if not for_ci:
        notes.append("# for CI, make the project in a subfolder instead: gpufleet init NAME --from-dstack .")
    elif re.search(r"[ +]file:", requirement):
        notes.append("# for CI, make requirements.txt name a copy of gpufleet that a runner can reach")
    _write_new_files(folder, files, link_venv=venv == VENV)
    return list(files), notes


def _virtualenv(folder: Path, *, may_link: bool) -> str | None:
    """Returns the project's path to this command's virtual environment, or None if it has none.

    That is VENV, which a runner can make too, unless the folder holds another environment under that name.
    """
    if sys.prefix == sys.base_prefix:
        return None
    taken = os.path.lexists(folder / VENV) and os.path.realpath(folder / VENV) != os.path.realpath(sys.prefix)
    return VENV if may_link and not taken else sys.prefix


def _package(clouds: Sequence[str]) -> str:
    extras = [cloud for cloud in clouds if capabilities(cloud).sdk]
    return f"{PACKAGE}[{','.join(extras)}]" if extras else PACKAGE


def _requirement(clouds: Sequence[str]) -> str:
    """Returns the line of requirements.txt that installs this copy of gpufleet."""
    name = _package(clouds)
    installed = importlib.metadata.distribution(PACKAGE)
    source = json.loads(installed.read_text("direct_url.json") or "{}")  # absent if it came from an index
    if vcs := source.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
    return f"{name} @ {source['url']}" if source else f"{name}=={installed.version}"


def _project_name(folder: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.name).strip("-.")[:100] or "fleet"
    # Pulumi keeps a project's own keys under its name, and refuses the name `pulumi`.
    return f"{name}-project" if name == "pulumi" else name


def _project_file(folder: Path, venv: str | None) -> str:
    """Returns the text of Pulumi.yaml."""
    name = _project_name(folder)
    # With no toolchain, Pulumi 3.227 and later go by a uv.lock or poetry.lock in any folder above.
    text = f"name: {json.dumps(name)}\nruntime:\n  name: python\n  options:\n    toolchain: pip\n"
    return f"{text}    virtualenv: {json.dumps(venv, ensure_ascii=False)}\n" if venv else text


def _write_new_files(folder: Path, files: dict[str, str], *, link_venv: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
        if link_venv and not os.path.lexists(folder / VENV):
            (folder / VENV).symlink_to(sys.prefix, target_is_directory=True)
    except OSError as error:
        raise GpufleetError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False


def _next_steps(
    folder: Path,
    stack: str,
    clouds: Sequence[str],
    *,
    example_hosts: bool,
    remote: bool,
    looks: Sequence[str],
    settings: Sequence[str] = (),
) -> list[str]:
    """Returns the commands that lead from here to a first job, and its removal."""
    python, stack_file = shlex.quote(sys.executable), _stack_file(stack)
    on_path = shutil.which("python3")
    pulumi_finds_python = sys.prefix != sys.base_prefix or (
        on_path and os.path.samefile(on_path, sys.executable)
    )
    steps = [
        (folder != Path(), f"cd {shlex.quote(str(folder))}"),
        (not shutil.which("pulumi"), "# install Pulumi: https://www.pulumi.com/docs/install/"),
        (not _is_installed("pip"), f"{python} -m ensurepip  # Pulumi lists packages with pip"),
        (not pulumi_finds_python, f"export PULUMI_PYTHON_CMD={python}"),
        (
            not all(_is_installed(sdk) for cloud in clouds if (sdk := capabilities(cloud).sdk)),
            f"{python} -m pip install '{_package(clouds)}'",
        ),
        (example_hosts, f"# put your hosts in {stack_file}"),
        (bool(clouds), f"gpufleet plan {stack_file}  # the price, with no credentials"),
        (True, "pulumi login --local  # unless you have a backend for Pulumi's state"),
        (True, f"pulumi stack init {stack}"),
        (True, "export PULUMI_CONFIG_PASSPHRASE=...  # the one that you chose, if it asked"),
        *((True, setting) for setting in settings),
        (remote, "gpufleet doctor  # checks your account or hosts, and changes nothing"),
        (True, "pulumi up"),
        *((True, look) for look in looks),
        (True, "pulumi destroy"),
    ]
    return [step for needed, step in steps if needed]
