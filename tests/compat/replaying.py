"""Emulators that record their answers or replay them, so that a fixture needs none of their insides."""

from tests.rigs.aws import AwsRig
from tests.rigs.azure import AzureRig
from tests.rigs.cloud import Reply
from tests.rigs.gcp import GcpRig


class Replaying:
    """Answers a read from `replies` if it is there. Any other call goes to the emulator, which starts empty.

    `heard` has the emulator's last answer to each read, and `asked` the text of each request.
    """

    def __init__(self, replies=None):
        super().__init__()
        self.replies, self.heard, self.asked = replies or {}, {}, []

    def key(self, request, call):
        """Returns the name of a read. It leaves out filters and versions, which later code may change."""
        return f"{request.method} {request.path.lower()}"

    def serve(self, request):
        with self.lock:
            call = self.route(request)
        self.asked.append(f"{request.path} {request.body.decode()}")
        if call.changing or call.op == "auth":
            return super().serve(request)
        key = self.key(request, call)
        if body := self.replies.get(key):
            content_type = "text/xml" if body.startswith("<") else "application/json"
            return Reply(200, body.encode(), {"Content-Type": content_type})
        reply = super().serve(request)
        if reply.status == 200:
            self.heard[key] = reply.body.decode()
        return reply


class ReplayingAws(Replaying, AwsRig):
    def key(self, request, call):
        return f"{call.action} {call.region}"

    def serve(self, request):
        """Replays a call that the emulator has a name for. It leaves any other to moto."""
        return super().serve(request) if self.route_name(request) else AwsRig.serve(self, request)


class ReplayingGcp(Replaying, GcpRig):
    pass


class ReplayingAzure(Replaying, AzureRig):
    def key(self, request, call):
        return super().key(request, call) + (" statusOnly" if "statusOnly" in request.query else "")


EMULATORS = {"aws": ReplayingAws, "gcp": ReplayingGcp, "azure": ReplayingAzure}
