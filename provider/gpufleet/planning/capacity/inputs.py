"""The inputs of a capacity plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.planning.jobs.reconcile import Reconciliation, reconcile


@dataclass(frozen=True)
class CapacityInputs:
    """All that a capacity plan depends on, apart from the offers, which are searched only when needed."""

    desired: DesiredState
    previous: CapacityPlan
    observation: Observation
    owner: str
    fleet_envs: Mapping[str, str]  # the fingerprint of each fleet's `env`
    now: float

    def reconcile_jobs(self, nodes: Sequence[Node], remembered: Mapping[str, Run]) -> Reconciliation:
        """Returns which runs stand and which jobs wait, if the stack keeps only `nodes`."""
        return reconcile(
            self.desired.jobs,
            remembered,
            nodes,
            self.observation.probes,
            owner=self.owner,
            fleet_envs=self.fleet_envs,
            now=self.now,
        )
