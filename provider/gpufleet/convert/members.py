"""Expands a matrix into a job for each of its members."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from gpufleet.model.desired import Job
from gpufleet.model.members import member_name
from gpufleet.text import natural_key


def members_of(job: Job, matrix: Mapping[str, Sequence[str]] | None) -> list[Job]:
    """Returns a copy of `job` for each combination of values, in natural order, or with no matrix itself."""
    if not matrix:
        return [job]
    combinations = (dict(zip(matrix, values, strict=True)) for values in product(*matrix.values()))
    members = (
        replace(
            job,
            name=member_name(job.name, values),
            renamed_from=job.renamed_from and member_name(job.renamed_from, values),
            variables=values,
        )
        for values in combinations
    )
    return sorted(members, key=lambda member: natural_key(member.name))
