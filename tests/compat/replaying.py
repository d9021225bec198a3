"""An emulator that records its listings or replays them, so that a fixture needs none of its insides."""

from tests.rigs.aws import AwsRig
from tests.rigs.cloud import Reply

LISTINGS = ("DescribeInstances", "DescribeVolumes", "DescribeInstanceStatus")


class ReplayingAws(AwsRig):
    def __init__(self, replies=None):
        super().__init__()
        self.replies, self.heard = replies or {}, {}

    def serve(self, request):
        action = self.route_name(request)
        key = f"{action} {self.route(request).region}" if action else None
        if key in self.replies:
            return Reply(200, self.replies[key].encode(), {"Content-Type": "text/xml"})
        reply = super().serve(request)
        if action in LISTINGS:
            self.heard[key] = reply.body.decode()
        return reply
