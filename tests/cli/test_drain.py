"""What `gpufleet drain` says, for a paper stack's nodes and a real shim's answers."""

from contextlib import closing
from dataclasses import replace

import pytest

from gpufleet.hosts.errors import Unreachable
from pulumi_gpufleet.cli.support import destinations
from tests.rigs.paper_stack import PaperStack, cloud_fleet, ssh_fleet
from tests.shim.hosts import HOLD, HOLDER, array, queue, task
from tests.shim.logins import NOBODY, Machine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    stack = PaperStack(tmp_path_factory.mktemp("drain"), "Deployment")
    stack.config["fleets"] = {
        "lab": ssh_fleet(stack.add_own_host()),
        "pool": cloud_fleet(1),
        "parked": cloud_fleet(1),
        "bare": cloud_fleet(1, shim=False),
    }
    stack.config["jobs"] = {"a": {"commands": ["true"]}}
    stack.up()
    stack.cloud.stop_machine(*stack.machines("parked"))
    stack.up()
    return stack.deployed


@pytest.fixture
def drain(gpufleet, deployed, monkeypatch):
    """Runs the command. Whichever node it names is reached as `through`, which is a host or an error."""

    def run(*arguments, through=None):
        def connect(_):
            if isinstance(through, Exception):
                raise through
            return through.transport

        monkeypatch.setattr(destinations.Destination, "connect", connect)
        return gpufleet("drain", *arguments, GITHUB_ACTOR="ada")

    monkeypatch.setattr(destinations, "load_deployed", lambda *_: deployed)
    return run


@pytest.mark.root
def test_it_says_what_runs_and_waits_and_what_to_do_next(drain, deployed):
    owner = deployed.job_components[0].inputs.owner
    with closing(Machine()) as machine:
        host, other = machine.login(), machine.login(uid=NOBODY)
        host.install(HOLDER)
        api = replace(task("api", "sleep 600", owner=owner, whole_host=True), labels={"restart": "always"})
        host.send(api, owner=owner)
        host.send(queue=queue(array(["s/N=1", "s/N=2"], HOLD)))
        assert drain("lab-0", through=host).out.splitlines() == [
            "Drained lab-0. No new job starts there.",
            "Running: api",
            "Queued: 2 members of s (another stack's)",
            "These never end by themselves: api. `gpufleet run JOB` moves one if another node has room, "
            "and `gpufleet stop JOB` ends it.",
            "Each stack's next `pulumi up`, or its watcher, deals its queued jobs to other nodes.",
            "To let it take jobs again: gpufleet drain lab-0 --undo",
        ]
        again = drain("pool-0", through=host).out
        assert ", by ada.\n" in again and "once it is empty, and it still has a running job. Until" in again

        refused = drain("lab-0", "--undo", through=other)
        assert refused.status == 1 and "lab-0 is still drained by root, another user" in refused.err
        assert f"root can delete /var/tmp/{next(machine.var_tmp.iterdir()).name}, and" in refused.err
        assert drain("lab-0", "--undo", through=host).out.startswith(
            "lab-0 takes jobs again.\nRunning: api\n"
        )
        assert drain("lab-0", "--undo", through=host)[:2] == (0, "lab-0 is not drained.\n")


@pytest.mark.parametrize(
    ("node", "error"),
    [
        ("lab-1", 'The stack has no node "lab-1". Did you mean lab-0?'),
        ("bare-0", "Cannot drain bare-0: fleet bare has `shim: false`"),
        ("parked-0", "Cannot drain parked-0: it was stopped at the last `pulumi up`"),
        (
            "lab-0",
            "Cannot drain lab-0: it timed out. A drain is kept on the host, so try again once it answers.",
        ),
    ],
)
def test_a_node_that_cannot_be_drained_is_an_error(drain, node, error):
    result = drain(node, through=Unreachable("it timed out."))
    assert (result.status, result.out) == (1, "") and error in result.err
