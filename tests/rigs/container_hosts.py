"""A real container behind each of the Runpod emulator's pods, with Docker's usual limits. Needs root."""

import base64
import io
import json
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import wait_until
from tests.rigs.registry import HOST
from tests.rigs.sshd import SYSTEM_PATH

BUILT = Path(__file__).resolve().parents[2] / ".tools/pod-image"  # by scripts/prepare-test-hosts
IMAGE = f"{HOST}/team/trainer:1"
WORKING_DIR = "/workspace"
_TOOLS = "/usr/local/nvidia/bin"
_BOOT_SECONDS = 300


def _layer(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size, entry.mode = len(text.encode()), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


class _Packages(SimpleHTTPRequestHandler):
    def log_request(self, code="-", size="-"):
        if self.path.endswith(".deb"):
            self.server.fetched.append(Path(self.path).stem)

    def log_message(self, *arguments):
        pass


class ContainerHosts:
    """Pods boot in the background. On a clock that skips its waits, `await_boots` must be its `on_sleep`.

    `IMAGE` is Debian. `fetched` has the packages that pods have asked us for.
    """

    def __init__(self, rig, docker, registry, folder):
        self.rig, self.docker, self.registry, self.folder = rig, docker, registry, Path(folder)
        self.fetched, self._boots, self._clients = [], {}, {}

    def __enter__(self):
        assert BUILT.is_dir(), "run scripts/prepare-test-hosts"
        self._exits = ExitStack()
        # The daemon's own bridge, in the tests' network.
        gateway = self.docker.run("network", "inspect", "bridge", "-f", "{{(index .IPAM.Config 0).Gateway}}")
        handler = partial(_Packages, directory=BUILT / "packages")
        server = self._exits.enter_context(ThreadingHTTPServer((gateway.strip(), 0), handler))
        server.fetched, self._source = self.fetched, "http://{}:{}/".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._exits.callback(server.shutdown)
        self._pool = self._exits.enter_context(ThreadPoolExecutor())
        self.rig.on_pod, self.rig.on_terminate = self._start, self._remove
        return self

    def __exit__(self, *exception):
        self.rig.on_pod = self.rig.on_terminate = None
        with self._exits:
            self.await_boots()
            for pod_id in list(self._clients):
                self._remove(pod_id)

    def push(self, *variables, files=None, bare=False, **settings):
        """Makes `IMAGE` one with these `NAME=value` and files, whose own entrypoint would fail.

        A `bare` one has no sshd or Python, and its pod's boot takes seconds to install them.
        """
        layers = ["layer.tar"] if bare else ["layer.tar", "installed.tar"]
        own = {"/etc/apt/sources.list": f"deb [trusted=yes] {self._source} ./\n", **(files or {})}
        self.registry.push_layers(
            [*((BUILT / name).read_bytes() for name in layers), _layer(own)],
            Env=[f"PATH={_TOOLS}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *variables],
            **{"WorkingDir": WORKING_DIR, "Entrypoint": ["false"], **settings},
        )

    def await_boots(self):
        for boot in list(self._boots.values()):
            boot.result()

    def volume(self, disk_id):
        """Returns the folder that has a network volume's files."""
        path = self.folder / disk_id
        path.mkdir(parents=True, exist_ok=True)
        return path

    def run(self, pod_id, script):
        """Returns what a script prints in the pod."""
        return self.docker.run("exec", pod_id, "/bin/sh", "-c", script)

    def _start(self, pod):
        self._boots[pod.id] = self._pool.submit(self._boot, pod)

    def _remove(self, pod_id):
        if client := self._clients.pop(pod_id, None):
            self.docker.run("rm", "--force", pod_id)
            client.wait()

    def _boot(self, pod):
        try:
            self._pull(pod)
        except RuntimeError as error:
            self.rig.fail_pull(pod.id, str(error).strip().partition("daemon: ")[2])
            return
        (program, *arguments), log = pod.extra["argv"], self.folder / pod.id / "log"
        argv = [
            "docker",
            "run",
            *self._options(pod),
            f"--entrypoint={program}",
            pod.extra["image"],
            *arguments,
        ]
        with log.open("w") as output:
            env = {"PATH": SYSTEM_PATH, "HOME": str(self.folder), **self.docker.env}
            client = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        wait_until(
            lambda: "Server listening" in log.read_text() or client.poll() is not None,
            "a boot",
            _BOOT_SECONDS,
        )
        with self.rig.lock:
            self._clients[pod.id] = client
            if pod.state == "terminated":
                self._remove(pod.id)
            elif client.poll() is not None:
                self.rig.keep_exiting(pod.id, log.read_text())

    def _pull(self, pod):
        settings, login = self.folder / pod.id / "docker", pod.extra["login"]
        settings.mkdir(parents=True, exist_ok=True)
        logins = {HOST: {"auth": base64.b64encode(":".join(login).encode()).decode()}} if login else {}
        (settings / "config.json").write_text(json.dumps({"auths": logins}))
        self.docker.run("--config", str(settings), "pull", pod.extra["image"])

    def _options(self, pod):
        kind, tools, env = self.rig.types[pod.instance_type], self.folder / pod.id / "bin", pod.extra["env"]
        tools.mkdir(exist_ok=True)
        memory = int(kind.gpu_memory_gib * 1024 * 0.96)
        FakeGpus(tools, kind.gpu_count, name=f"NVIDIA {kind.gpu_name}", memory_mib=memory)
        return [
            f"--name={pod.id}",
            f"--volume={tools}:{_TOOLS}",
            *([f"--user={env['RUNPOD_POD_USER']}"] if "RUNPOD_POD_USER" in env else []),
            *(f"--env={name}={value}" for name, value in env.items()),
            *(f"--publish={pod.address}:{public}:{own}" for own, public in pod.extra["ports"].items()),
            *(f"--volume={self.volume(disk_id)}:{path}" for disk_id, path in pod.extra["mounts"].items()),
        ]
