"""All that Offers' decision depends on, but for the offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.planning.jobs.reconcile import Reconciliation, reconcile


@dataclass(frozen=True)
class CapacityInputs:
    wants: DesiredState
    previous: CapacityPlan
    observation: Observation
    owner: str
    fleet_envs: Mapping[str, str]
    now: float

    def ledger(self, nodes: Sequence[Node], remembered: Mapping[str, Run]) -> Reconciliation:
        return reconcile(
            self.wants.jobs,
            remembered,
            nodes,
            self.observation.probes,
            owner=self.owner,
            fleet_envs=self.fleet_envs,
            now=self.now,
        )
