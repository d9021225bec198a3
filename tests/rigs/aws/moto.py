"""A plain moto server, in a process of its own."""

import contextlib
import http.client
import os
import subprocess
import sys
from pathlib import Path

from tests.rigs.cloud import Reply

_IMAGES = Path(__file__).with_name("moto_images.json")  # moto's own thousands take seconds to load and list

# It ends when its input closes, so it never outlives a test that was killed.
_SERVE = """
import gc, logging, sys
gc.set_threshold(200_000)  # collecting takes much of the time in which moto loads its tables
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Moto:
    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"MOTO_AMIS_PATH": str(_IMAGES)},
        )
        self.port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def send(self, method, target, headers=(), body=b""):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, body, dict(headers))
            response = connection.getresponse()
            hop = ("connection", "transfer-encoding", "server", "date")
            kept = {name: value for name, value in response.getheaders() if name.lower() not in hop}
            return Reply(response.status, response.read(), kept)

    def reset(self):
        self.send("POST", "/moto-api/reset")
