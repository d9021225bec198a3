"""Solves an integer program. It is the only module that knows HiGHS."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

Terms = Mapping[int, float]  # coefficients by variable
Row = tuple[Terms, float, float]  # with its least and most

MAX_VARIABLES = 50_000  # HiGHS has no limit on the work of its first node but the size of the program

_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "random_seed": 0,
    "mip_rel_gap": 0.0,
}
_LOCK = threading.Lock()  # HiGHS keeps its task scheduler outside the solver object


class ModelTooLarge(Exception):
    """The model would have more variables than the solver may be given."""


@dataclass(frozen=True)
class SolverResult:
    """The best values found, the lower bound that was proved, and the branch-and-bound nodes used."""

    values: list[int] | None
    bound: int | None
    nodes: int


def ones(variables: Iterable[int], coefficient: float = 1) -> dict[int, float]:
    """Returns the terms that give each variable the same coefficient."""
    return dict.fromkeys(variables, coefficient)


class LinearSystem:
    """Whole-number variables from zero up, and linear limits on them."""

    def __init__(self) -> None:
        self.most: list[int] = []
        self._rows: list[Row] = []

    def variable(self, most: int) -> int:
        """Adds a variable from 0 to `most`, and returns its number."""
        if len(self.most) >= MAX_VARIABLES:
            raise ModelTooLarge
        self.most.append(most)
        return len(self.most) - 1

    def limit(self, terms: Terms, least: float = -math.inf, most: float = math.inf) -> None:
        """Requires the sum of the terms to be from `least` to `most`."""
        self._rows.append((terms, least, most))

    def balance(self, left: Terms, right: Terms) -> None:
        """Requires the two sums, which share no variable, to be equal."""
        self.limit({**left, **{variable: -weight for variable, weight in right.items()}}, 0, 0)

    def minimize(
        self, objective: Terms, extra: Sequence[Row], start: Sequence[int], max_nodes: int
    ) -> SolverResult:
        """Minimizes the objective, whose coefficients are whole numbers, under the `extra` rows too.

        `start` is a solution to improve on.
        """
        import highspy

        rows = [*self._rows, *extra]
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(self.most), len(rows)
        model.col_cost_ = [objective.get(variable, 0) for variable in range(len(self.most))]
        model.col_lower_, model.col_upper_ = [0.0] * len(self.most), [*map(float, self.most)]
        model.integrality_ = [highspy.HighsVarType.kInteger] * len(self.most)
        model.row_lower_, model.row_upper_ = [row[1] for row in rows], [row[2] for row in rows]
        model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        model.a_matrix_.start_ = [0, *accumulate(len(row[0]) for row in rows)]
        model.a_matrix_.index_ = [variable for row in rows for variable in row[0]]
        model.a_matrix_.value_ = [weight for row in rows for weight in row[0].values()]
        first = highspy.HighsSolution()
        first.col_value = list(start)
        with _LOCK:
            solver = highspy.Highs()
            for option, value in {**_OPTIONS, "mip_max_nodes": max_nodes}.items():
                solver.setOptionValue(option, value)
            solver.passModel(model)
            solver.setSolution(first)
            solver.run()
            info, values = solver.getInfo(), solver.getSolution().col_value
            closed = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return SolverResult(None, None, max_nodes)
        whole = [round(value) for value in values]
        if closed:
            bound = round(sum(weight * whole[variable] for variable, weight in objective.items()))
        else:
            bound = math.ceil(info.mip_dual_bound - 1e-3) if math.isfinite(info.mip_dual_bound) else None
        return SolverResult(whole, bound, max(0, info.mip_node_count))
