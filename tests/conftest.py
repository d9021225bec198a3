"""What every test gets: no way out to a real cloud, seeded property tests, and skips that CI refuses."""

import atexit
import gc
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.rigs.abilities import has
from tests.rigs.containers import Docker, Podman
from tests.rigs.host_python import host_python, with_compiled_shim
from tests.rigs.registry import Registry
from tests.rigs.sshd import NO_DOCKER_DAEMON

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "LAMBDA_", "RUNPOD_", "VERDA_", "DATACRUNCH_")
for name in list(os.environ):
    if name.startswith((*CLOUD_VARIABLES, "PULUMI_", "DOCKER_")) or name == "SSH_AUTH_SOCK":
        del os.environ[name]
os.environ.update(
    NO_DOCKER_DAEMON,
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
    GOGC="off",  # Pulumi's CLI is short-lived here, and collecting takes half of its start
    GOMEMLIMIT="512MiB",
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    XDG_STATE_HOME=tempfile.mkdtemp(prefix="gpufleet-state-"),  # where the archive is by default
)
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
if not os.environ.get("SHIM_PYTHON"):  # xdist's workers inherit it
    os.environ["SHIM_PYTHON"] = str(with_compiled_shim(host_python()))

# A shell's background job ignores SIGINT and SIGQUIT, and `nohup` ignores SIGHUP. Child processes inherit
# that, and a blocked signal too, but not a handler. So with handlers they start as they do in a terminal.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])

gc.set_threshold(100_000)  # each full collection visits all the objects of the SDKs
atexit.register(gc.freeze)  # or Python searches them all again as it exits


@pytest.fixture(scope="session")
def shared_registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def registry(shared_registry):
    """The registry that `docker` pulls from, as Podman does on a host that has its `env`."""
    yield shared_registry
    shared_registry.reset()


@pytest.fixture(scope="session")
def podman(shared_registry):
    with Podman(shared_registry.env) as podman:
        yield podman


@pytest.fixture(scope="session")
def docker(shared_registry):
    with Docker(shared_registry.env) as docker:
        yield docker


@pytest.fixture(params=["docker", "podman"])
def runtime(request):
    """Each container runtime in turn. A test that needs only one of them has `on("docker")`."""
    return request.getfixturevalue(request.param)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs: is only for the clouds that have this; see rigs/abilities.py")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Leaves out the tests of what their cloud lacks, and puts the files that have slow tests first.

    No worker is then left alone with one of those at the end.
    """
    items[:] = [
        item
        for item in items
        if all(
            has(item.callspec.params["backend"], *mark.args, **mark.kwargs)
            for mark in item.iter_markers("needs")
        )
    ]
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests stay to the end


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"no test may skip in CI: {report.longrepr}"
    return report
