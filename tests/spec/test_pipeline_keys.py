"""The diagnostics of `matrix`, `after`, `outputs` and `restart`."""

import pytest

from gpufleet.spec import UNKNOWN, check_file, load_stack_file
from tests.spec.stacks import errors, stack, with_job


def matrix(values):
    return {"matrix": {"V": values}}


def after(**predecessors):
    return {name: {"image": "i", "after": names} for name, names in predecessors.items()}


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"matrix": {}}, "matrix: is empty. Give it a variable"),
        ({"matrix": [{"V": [1]}]}, "matrix: a list is not a map"),
        ({"matrix": {"learning-rate": [1]}}, "matrix.learning-rate: is not a variable's name"),
        ({"matrix": {1: [1]}}, "matrix.1: is not a variable's name"),
        ({"matrix": {f"V{i}": [1] for i in range(33)}}, "matrix: has 33 variables, and may have 32"),
        ({**matrix([1]), "env": ["V"]}, "matrix.V: is also set in env"),
        (matrix([]), "matrix.V: is an empty list"),
        (matrix(range(3, 1)), "matrix.V: is an empty range"),
        (matrix(None), "matrix.V: an empty value is neither a list nor a range"),
        (matrix(20), "matrix.V: 20 is neither a list nor a range"),
        (matrix("1-20"), 'matrix.V: "1-20" is neither a list nor a range'),
        (matrix({"min": 1}), "matrix.V: a map is neither a list nor a range"),
        (matrix({1, 2}), "matrix.V: a Python set is neither a list nor a range"),
        *(
            (matrix(bad), f'matrix.V: "{bad}" is not a range')
            for bad in ("1..", "0.1..0.5", "01..10", "1...3")
        ),
        (matrix("20..1"), 'matrix.V: "20..1" runs backwards. Write 1..20.'),
        (matrix([1, 2, "1"]), 'matrix.V[2]: repeats the value "1"'),
        (matrix(["adam", "Adam"]), 'matrix.V[1]: "Adam" differs from "adam" only in case'),
        (matrix([[1, 2]]), "matrix.V[0]: a list is not allowed as one value"),
        (matrix([{"a": 1}]), "matrix.V[0]: a map is not allowed as one value"),
        (matrix([None]), "matrix.V[0]: is null"),
        (matrix(["a\0"]), 'matrix.V[0]: "a\\u0000" holds a NUL'),
        (matrix(["\ud800"]), 'matrix.V[0]: "\\ud800" is not valid Unicode'),
        (matrix(["x" * 1001]), f'matrix.V[0]: "{"x" * 79}..." has 1,001 characters'),
        (matrix(["${{ secrets.A }}"]), 'matrix.V[0]: "${{ secrets.A }}" holds a ${{ reference'),
        (matrix("1..${{ env.N }}"), 'matrix.V: "1..${{ env.N }}" holds a ${{ reference'),
        (matrix([1, f"a{UNKNOWN}"]), "matrix.V[1]: is not known in a preview"),
        (matrix(UNKNOWN), "matrix.V: is not known in a preview"),
        ({"matrix": UNKNOWN}, "matrix: is not known in a preview"),
        (matrix("1..10000000000"), 'matrix.V: "1..10000000000" has 10,000,000,000 values, and a matrix may'),
        (matrix(range(10**21)), f"matrix.V: has {10**21:,} values, and a matrix may have 10,000 members"),
        ({"matrix": {"A": "0..100", "B": "1..100"}}, "matrix: has 10,100 members (101 of A x 100 of B), and"),
        ({"after": []}, "after: is an empty list"),
        ({"after": "j"}, 'after: "j" is this job itself'),
        ({"after": "a, b"}, 'after[0]: "a, b" is not one name'),
        (
            {"after": ["s/V=1"]},
            """after[0]: "s/V=1" is a member's name, and a job waits for a whole matrix.""",
        ),
        ({"outputs": []}, "outputs: is an empty list"),
        *(
            ({"outputs": bad}, f'outputs[0]: "{bad}" is not within the working directory')
            for bad in ("/data", "~/out", "..", "a/../../b")
        ),
        ({"outputs": ["a", "*.pt"]}, 'outputs[1]: "*.pt" looks like a glob. Paths are literal.'),
        ({"outputs": [""]}, 'outputs[0]: "" is not a path'),
        ({"outputs": "x" * 1001}, f'outputs[0]: "{"x" * 79}..." is longer than 1,000 characters'),
        ({"outputs": list(range(101))}, "outputs: has 101 paths, and may have 100"),
        ({"restart": True}, "restart: true is not a choice here. Write always or no."),
        ({"restart": "on-failure"}, 'restart: "on-failure" is not a choice here'),
        ({"restart": "always", "max_duration": "1h"}, 'max_duration: "1h" would end a job that has restart'),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str) else "",
)
def test_errors(keys, start):
    [error] = errors(**with_job(**keys))
    assert error.startswith(f"jobs.j.{start}"), error


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        (matrix(["1..20"]), 'matrix.V: "1..20" in a list is one value'),
        ({"outputs": "run-$SEED"}, 'outputs[0]: "run-$SEED" has no variable expanded'),
        ({"outputs": "epoch[0-9]"}, 'outputs[0]: "epoch[0-9]" looks like a glob'),
        ({"outputs": "a.pt, logs"}, 'outputs[0]: "a.pt, logs" is one path'),
        ({"restart": "always", "retry": True}, "retry: matters only for no-capacity"),
    ],
)
def test_warnings(keys, start):
    [warning] = stack(**with_job(**keys)).warnings
    assert warning.startswith(f"jobs.j.{start}"), warning


def test_a_server_may_wait_for_capacity():
    assert stack(**with_job(restart="always", retry={"on_events": "no-capacity"})).warnings == []


def test_a_preview_need_not_know_predecessors_or_outputs():
    spec = stack(jobs={"a": {"image": "i"}, "b": {"image": "i", "after": ["a", UNKNOWN], "outputs": UNKNOWN}})
    assert (spec.jobs["b"].after, spec.jobs["b"].outputs) == (("a",), (UNKNOWN,))


def test_one_mistake_in_every_value_gives_few_errors():
    assert len(errors(**with_job(**matrix([1] * 5000)))) == 10


def test_the_stack_has_a_limit_too():
    jobs = {name: {"image": "i", **matrix("1..10000")} for name in "ab"}
    assert list(stack(jobs=jobs).jobs) == ["a", "b"]
    [error] = errors(jobs={**jobs, "c": {"image": "i", **matrix([1])}})
    assert error.startswith("jobs.a.matrix: has 10,000 of the stack's 20,001 members, and a stack may have")


def test_an_unknown_predecessor():
    assert errors(jobs=after(prepare=None, train="prepar")) == [
        """jobs.train.after: "prepar" is not one of the stack's jobs. Did you mean prepare?"""
    ]


def test_a_predecessor_that_never_ends():
    [error] = errors(jobs={"api": {"image": "i", "restart": "always"}, **after(test="api")})
    assert error.startswith('jobs.test.after: "api" has restart: always, so it is never done.')


def test_each_cycle_is_shown_without_the_jobs_that_lead_to_it():
    start = "makes a cycle, so none of these can start:"
    assert errors(jobs=after(a="c", b=["e", "c"], c="d", d="b", e=None, x="y", y=["x", "a"])) == [
        f"jobs.c.after: {start} c after d after b after c. Remove one link.",
        f"jobs.x.after: {start} x after y after x. Remove one link.",
    ]


def test_a_long_chain_and_a_long_cycle():
    chain = {f"j{i}": [f"j{i + 1}", f"j{min(i + 2, 2000)}"] for i in range(2000)}
    assert len(stack(jobs=after(**chain, j2000=None)).jobs) == 2001
    [error] = errors(jobs=after(**chain, j2000="j0"))
    assert "j3 after j4 after 1,991 more after j1996" in error and "j2000 after j0." in error


def stack_file(folder, job, above=""):
    path = folder / "Pulumi.test.yaml"
    path.write_text(
        f"{above}\nconfig:\n  gpufleet:include: t.yml\n  gpufleet:jobs:\n    j: {{image: i, {job}}}"
    )
    return path


def test_an_included_file_keeps_its_spellings_and_takes_part_in_the_order(tmp_path):
    words = ["0.10", "1e-4", "010", "1.0", "True", "2024-01-02", "12345678901234567890", ".inf"]
    (tmp_path / "t.yml").write_text(f"type: task\nimage: i\nafter: j\nmatrix: {{V: [{', '.join(words)}]}}")
    assert load_stack_file(stack_file(tmp_path, "")).jobs["t"].matrix == {"V": tuple(words)}
    assert check_file(tmp_path / "t.yml") == ([], [])
    [error], _ = check_file(stack_file(tmp_path, "after: t"))
    assert "j after t after j" in error


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("[1, 3.10]", 'V[1]: Pulumi would change 3.10 to 3.1. Put quotes around it: "3.10"'),
        ("*rates", 'V[0]: Pulumi would change 1e-4 to 0.0001. Put quotes around it: "1e-4"'),
        ("[.inf]", 'Put quotes around it: ".inf"'),
        ("[12345678901234567890]", "V[0]: is too large a number for Pulumi to pass on. Put quotes"),
        ("[{secure: v1}]", "V[0]: is secret."),
        ("{secure: v1}", "V: is secret."),
    ],
)
def test_what_a_stack_file_cannot_pass_on(tmp_path, values, words):
    (tmp_path / "t.yml").write_text("type: task\nimage: i")
    [error], warnings = check_file(stack_file(tmp_path, f"matrix: {{V: {values}}}", "rates: &rates [1e-4]"))
    assert words in error and warnings == []


def test_a_variable_may_be_named_secure(tmp_path):
    (tmp_path / "t.yml").write_text("type: task\nimage: i")
    spec = load_stack_file(stack_file(tmp_path, "matrix: {secure: [true, false]}"))
    assert spec.jobs["j"].matrix == {"secure": ("true", "false")}
