"""Keeps the registry logins with which Runpod pulls private images. They belong to the whole account."""

import hashlib
import re
import threading

from gpufleet.clouds.errors import InUse
from gpufleet.clouds.runpod.api import BACKEND, Api, Row, path_of
from gpufleet.model.cloud import AuxResource, Container, Ref

KIND = "registry login"
_NAME = re.compile(r"gpufleet-(?P<owner>[0-9a-f]{12})-(?P<region>.+)-[0-9a-f]{16}")


class Logins:
    """The logins of one account. A name holds the owner, the region and a digest of the login."""

    def __init__(self, api: Api) -> None:
        self._api, self._lock = api, threading.Lock()

    def ensure(self, owner: str, region: str, container: Container) -> str:
        """Returns the id of the container's login, which it stores unless it is there."""
        # A login can't be read back or edited. The hash is slow, since the account's other users see it.
        secret = f"{container.username}\n{container.password}".encode()
        digest = hashlib.pbkdf2_hmac("sha256", secret, owner.encode(), 100_000).hex()[:16]
        name = f"gpufleet-{owner}-{region}-{digest}"
        with self._lock:
            login = next((row for row in self._list() if row["name"] == name), None)
            body = {"name": name, "username": container.username, "password": container.password}
            return str((login or self._api.change("POST", "/registries", body).body)["id"])

    def listed(self, region: str, owner: str | None) -> list[AuxResource]:
        """Returns that owner's logins for the region, or anyone's."""
        found = [
            (row["id"], name["owner"])
            for row in self._list(region)
            if (name := _NAME.fullmatch(row["name"]))
            and name["region"] == region
            and owner in (None, name["owner"])
        ]
        pods = self._api.pods(region) if found else []
        used = {pod.get("registry") for pod in pods if pod["status"] != "TERMINATED"}
        return [AuxResource(Ref(BACKEND, region, "", key), whose, KIND, key in used) for key, whose in found]

    def delete(self, ref: Ref) -> None:
        """Deletes the login unless it is gone. Raises InUse while a pod has it."""
        reply = self._api.change("DELETE", path_of("registries", ref.id), allow=(400, 404))
        # Runpod answers 400 both for one that is in use and for one that is gone.
        if reply.status == 400 and any(row["id"] == ref.id for row in self._list()):
            raise InUse(f"A pod still has the runpod registry login {ref.id}.")

    def _list(self, region: str | None = None) -> list[Row]:
        return self._api.listing("registries", "registries", region)
