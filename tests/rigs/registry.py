"""An image registry on loopback that wants a login.

It is also the proxy by which clients reach it, so it can have a cloud registry's host name with no DNS.
"""

import base64
import hashlib
import json
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.rigs.azure.certificate import Certificate
from tests.rigs.containers import image_layer

_OCI = "application/vnd.oci.image"
HOST = "registry.test"
CLOUD_HOSTS = {
    "aws": "123456789012.dkr.ecr.eu-west-1.amazonaws.com",
    "gcp": "europe-west4-docker.pkg.dev",
    "azure": "team.azurecr.io",
}
LOOKALIKE_HOST = "team.azurecr.io.example.com"


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _image(layers, settings):
    """Returns a manifest, and its blobs by digest."""
    root = {"type": "layers", "diff_ids": list(map(_digest, layers))}
    config = json.dumps({"os": "linux", "config": settings, "rootfs": root}).encode()

    def descriptor(kind, content):
        return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(content), "size": len(content)}

    parts = {
        "config": descriptor("config.v1+json", config),
        "layers": [descriptor("layer.v1.tar", layer) for layer in layers],
    }
    return json.dumps({"schemaVersion": 2, **parts}).encode(), {
        _digest(blob): blob for blob in (config, *layers)
    }


class Registry:
    """Every name is the same image, for a client with `env` whose "USER:PASSWORD" is `login`.

    With no `login` it is public. `exchange` answers the form that is posted to /oauth2/exchange, as ACR does.
    """

    def __init__(self):
        self.certificate = Certificate(HOST, *CLOUD_HOSTS.values(), LOOKALIKE_HOST)
        self.reset()

    def reset(self):
        self.login, self.logins, self.exchange = None, [], lambda form: None
        self.on_request = lambda path: None  # it may wait, or return the status of a failure
        self.missing_tags = set()
        self.push()

    def push(self, *variables):
        """Replaces the image by one that has these `NAME=value`."""
        self.push_layers([image_layer()], Env=["PATH=/bin", *variables])

    def push_layers(self, layers, **settings):
        """Replaces the image by one of these tars. `settings` are its `Env`, `WorkingDir` and the like."""
        self.manifest, self.blobs = _image(layers, settings)

    def __enter__(self):
        self._exits = ExitStack()
        self._exits.enter_context(closing(self.certificate))
        server = self._exits.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.registry = self
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._exits.callback(server.shutdown)
        self.env = {
            "HTTPS_PROXY": f"http://127.0.0.1:{server.server_port}",
            "SSL_CERT_FILE": self.certificate.path,
        }
        return self

    def __exit__(self, *exception):
        self._exits.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # a client that has given up
            super().handle()

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with self.server.registry.certificate.context.wrap_socket(
            self.connection, server_side=True
        ) as tunnel:
            _Handler(tunnel, self.client_address, self.server)
        self.close_connection = True

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        token = self.path == "/oauth2/exchange" and self.server.registry.exchange(form)
        self._reply(200 if token else 401, json.dumps({"refresh_token": token} if token else {}).encode())

    def do_GET(self):
        registry = self.server.registry
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if login.strip(":"):
            registry.logins.append(login)
        if failure := registry.on_request(self.path):
            self._reply(failure, b"{}")
        elif registry.login not in (None, login):
            error = {"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]}
            self._reply(401, json.dumps(error).encode(), {"WWW-Authenticate": 'Basic realm="registry"'})
        elif self.path.rpartition("/manifests/")[2] in registry.missing_tags:
            error = {"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}
            self._reply(404, json.dumps(error).encode(), {"Content-Type": "application/json"})
        elif "/manifests/" in self.path:
            self._reply(200, registry.manifest, {"Content-Type": f"{_OCI}.manifest.v1+json"})
        else:
            self._reply(200, registry.blobs.get(self.path.rpartition("/")[2], b"{}"))

    do_HEAD = do_GET

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
