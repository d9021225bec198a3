"""What `matrix`, `after`, `outputs` and `restart` become."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.convert import desired_state_of, programs_of
from gpufleet.model.members import base_name, member_name
from gpufleet.spec import load_stack_file
from gpufleet.spec.matrix import MAX_MEMBERS
from tests.spec.stacks import SAMPLES, job, program, stack, with_job


def members(**keys):
    return desired_state_of(stack(**with_job(**keys))).jobs


def test_a_pipeline():
    spec = load_stack_file(SAMPLES / "Pulumi.pipeline.yaml")
    jobs, programs = {job.name: job for job in desired_state_of(spec).jobs}, programs_of(spec, {}, SAMPLES)
    assert spec.warnings == [] and len(jobs) == 3 + 2 * 2 * 3
    assert list(programs) == ["board", "prep", "report", "sweep"]
    member = jobs["sweep/LR=1e-4,OPTIMIZER=sgd,SEED=3"]
    assert (member.variables, member.after) == ({"LR": "1e-4", "OPTIMIZER": "sgd", "SEED": "3"}, ("prep",))
    assert (programs["sweep"].env, programs["sweep"].outputs) == ({}, ("model.pt", "metrics"))
    assert jobs["report"].after == ("prep", "sweep")
    assert [name for name, job in jobs.items() if job.restart_always] == ["board"]
    assert [name for name, program in programs.items() if program.restart_always] == ["board"]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("9..11", ["9", "10", "11"]),
        (" -1 .. 0", ["0", "-1"]),
        ("5..5", ["5"]),
        (range(20, 0, -10), ["10", "20"]),
        ((True, 0.5, 2.0, "0.10", "", 10**30), ["", "0.10", "0.5", "2", str(10**30), "true"]),
        (["$HOME `x`\n"], ["$HOME `x`\n"]),
    ],
)
def test_values_are_text_in_natural_order_of_names(written, values):
    assert [member.variables for member in members(matrix={"V": written})] == [{"V": v} for v in values]


def test_members_differ_from_the_plain_job_only_in_name_and_variables():
    plain = job(env={"A": "1"})
    for member in members(env={"A": "1"}, matrix={"X": [1, 2], "Y": ["a"]}):
        assert replace(member, name="j", variables={}) == plain


def test_another_value_or_order_leaves_the_other_members_alone():
    before = members(matrix={"X": [1, 2], "Y": ["a", "b"]})
    after = members(matrix={"Y": ["b", "a"], "X": "0..2"})
    assert after[2:] == before


def test_a_renamed_matrix_renames_each_member():
    renamed = members(renamed_from="old", matrix={"X": [1, "y" * 200]})
    assert [m.renamed_from for m in renamed] == [f"old/{m.name.removeprefix('j/')}" for m in renamed]


def test_the_largest_matrix():
    names = {member.name for member in members(matrix={"A": "1..100", "B": range(MAX_MEMBERS // 100)})}
    assert len(names) == MAX_MEMBERS >= 10_000


@given(st.lists(st.tuples(st.text(), st.text()), min_size=2, max_size=2, unique=True), st.integers(0, 130))
def test_names_are_distinct_and_safe_as_folders(pairs, padding):
    one, other = (member_name("j", {"A": "x" * padding + a, "B": b}) for a, b in pairs)
    assert one != other and base_name(one) == "j"
    assert one.count("/") == 1 and one.isascii() and one.isprintable() and len(one) <= 122


def test_no_value_spells_a_shortened_name():
    shortened = member_name("j", {"A": "x" * 200})
    assert member_name("j", {"A": shortened.removeprefix("j/A=")}) != shortened


def test_a_predecessor_counts_once_and_changes_no_digest():
    first, last = desired_state_of(
        stack(jobs={"a": {"image": "i"}, "b": {"image": "i", "after": ["a", "a"], "restart": "always"}})
    ).jobs
    assert last == replace(first, name="b", after=("a",), restart_always=True)


@pytest.mark.parametrize(
    ("written", "paths"),
    [
        (None, ()),
        ("./out//", ("out",)),
        (["a/b/c", "ab", "x/../a/", "a", "a/b"], ("ab", "a")),
        (["a", "."], (".",)),
        (["..a", "./~", 7], ("..a", "~", "7")),
    ],
)
def test_outputs_are_normalised(written, paths):
    assert program(outputs=written).outputs == paths


@pytest.mark.parametrize("written", [None, "no", "No", False, "false", "always", "Always"])
def test_restart(written):
    assert job(restart=written, max_duration="off").restart_always == (written in ("always", "Always"))
