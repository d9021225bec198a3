"""Random stories. A step of one is the name of a World's method, and its arguments."""

from dataclasses import replace
from itertools import chain

from hypothesis import strategies as st

from tests.model.declared import GPUS, OWN_HOSTS, Declared, Job


def _step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


def _seldom(value, usual=False):
    return st.sampled_from([usual, usual, usual, value])


_NUMBER = st.integers(0, 3)
_SIZE = st.sampled_from([(0, 2), (0, 1), (0, 1), (1, 1), (1, 1), (1, 2), (1, 2), (2, 2), (0, 3), (2, 3)])
_BLOCKS = st.sampled_from([1, 2, GPUS, "flexible", "flexible"])
_JOB = st.builds(
    Job,
    gpus=st.sampled_from([GPUS, GPUS, 2, 2, 1, 1, 0]),
    nodes=_seldom(2, 1),
    volume=_seldom(True),
    fleet=st.sampled_from([None, None, "pool", "lab"]),
    priority=_seldom(5, 0),
    retry=_seldom(True),
    max_duration=_seldom(True),
    after=st.sampled_from([None, None, None, "a", "b"]),
)

# What happens between commands, with how often.
EVENTS = {
    "end a job": (6, _step("end_job", _NUMBER, _seldom(1, 0))),
    "empty a host": (2, _step("empty_a_host", _NUMBER)),
    "pass time": (2, _step("pass_time", st.sampled_from([120, 25, 45]))),
    "pass a night": (3, _step("pass_a_night")),
    "edit a job": (3, _step("edit_job", _NUMBER, st.sampled_from([None, None, GPUS, 1]))),
    "edit after": (1, _step("edit_after", _NUMBER, st.sampled_from([None, "a", "b"]))),
    "revert": (2, _step("revert")),
    "add a job": (2, _step("add_job", _JOB)),
    "remove a job": (1, _step("remove_job", _NUMBER)),
    "edit the GPU": (3, _step("switch_gpu")),
    "edit the size": (1, _step("edit", st.just("size"), _SIZE)),
    "edit blocks": (2, _step("edit", st.just("blocks"), _BLOCKS)),
    "edit env": (1, _step("change_env")),
    "edit the hosts": (1, _step("add_or_remove_host", _NUMBER)),
    "sell out": (1, _step("sell_out_or_restock")),
    "preempt": (1, _step("preempt", _NUMBER)),
    "stop": (1, _step("stop_machine", _NUMBER)),
    "reboot": (1, _step("reboot", _NUMBER)),
    "silence": (2, _step("silence", _NUMBER)),
    "restore": (1, _step("restore", _NUMBER)),
    "sell out starts": (1, _step("sell_out_starts")),
    "deny starts": (1, _step("deny_or_allow_starts")),
    "log in": (1, _step("log_in_or_out", _NUMBER)),
    "break the archive": (2, _step("break_or_mend_the_archive")),
    "fail a GPU": (1, _step("fail_or_mend_a_gpu", _NUMBER, _NUMBER)),
    "take a GPU": (1, _step("start_or_end_an_outside_process", _NUMBER, _NUMBER)),
    "drain": (1, _step("drain_or_undo", _NUMBER)),
    "preview": (1, _step("preview")),
}
_AT_DAWN = ["sell out starts", "deny starts", "break the archive", "edit a job", "add a job", "edit the size"]

# Most deploys make few changes, so early moments are the likeliest to be reached.
_CHANGE = st.sampled_from([1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 10, 12])
_MOMENT = st.one_of(
    st.tuples(st.just("before change"), _CHANGE),
    st.tuples(st.just("after change"), _CHANGE),
    st.tuples(st.just("at the engine's step"), st.integers(1, 100)),
)
_ANSWER = st.tuples(st.just("after answer"), st.integers(1, 6))


def _at(moment, action):
    return st.tuples(moment, action).map(lambda parts: (*parts[0], *parts[1]))


_KILL = _at(_MOMENT, _step("kill"))
_END = _at(_MOMENT, EVENTS["end a job"][1])
_RACE = _step("before stop", st.just(1), st.just("move_the_queues"))
COMMANDS = {
    "up": (6, _step("up")),
    "up, sold out": (2, _step("up_while_sold_out")),
    "up, in an outage": (2, _step("up_in_an_outage")),
    "up, killed": (3, _step("up", _KILL)),
    "up, denied": (1, _step("up", _step("before cloud change", st.integers(1, 4), st.just("deny")))),
    "up, as a job ends": (2, _step("up", _END)),
    "up, as a job ends, killed": (1, _step("up", _END, _KILL)),
    "up, as the queues move": (2, _step("up", _RACE)),
    "up, as the queues move, killed": (1, _step("up", _RACE, _KILL)),
    "up, as a host goes silent": (1, _step("up", _at(_MOMENT, EVENTS["silence"][1]))),
    "up, as a host closes": (1, _step("up", _at(_MOMENT, EVENTS["drain"][1] | EVENTS["take a GPU"][1]))),
    "up, slowly": (2, _step("up", _at(_MOMENT | _ANSWER, _step("pass_time", st.just(45))))),
    "replace": (1, _step("up_with_replace", st.integers(0, 9))),
    "destroy": (1, _step("destroy_in_vain")),
}


def _one_of(table, names):
    return st.sampled_from([name for name in names for _ in range(table[name][0])]).flatmap(
        lambda name: table[name][1]
    )


@st.composite
def _first_configurations(draw, mode):
    declared = Declared(
        mode,
        size=draw(_SIZE),
        cluster=draw(st.booleans()),
        waits=draw(_seldom(True)),
        sends=draw(st.sampled_from([False, False, True])),
        spot=draw(_seldom(True)),
        blocks=draw(_BLOCKS),
        hosts=frozenset(range(draw(st.sampled_from([0, 0, 1, 1, OWN_HOSTS])))),
    )
    if not replace(declared, jobs={"a": Job()}).is_valid():
        declared = replace(declared, hosts=frozenset([0]))
    for name in "abcde"[: draw(st.integers(1, 5))]:
        job = draw(_JOB)
        # A job that could never run loses what stands in its way.
        simpler = [
            job,
            replace(job, after=None),
            replace(job, after=None, volume=False),
            replace(job, after=None, volume=False, fleet=None),
            Job(gpus=job.gpus),
        ]
        choices = (replace(declared, jobs={**declared.jobs, name: choice}) for choice in simpler)
        declared = next(choice for choice in choices if choice.is_valid())
    return declared


def stories(mode, events=EVENTS, commands=COMMANDS):
    """Returns a strategy for a first configuration, steps and a seed, with only the named kinds of step."""
    command, event = _one_of(COMMANDS, commands), _one_of(EVENTS, events)
    rounds = st.tuples(st.lists(event, min_size=1, max_size=3), command).map(lambda r: [*r[0], r[1]])
    if "revert" in events:
        # Left to chance, an edit is seldom deployed and then undone.
        edit = _one_of(EVENTS, [name for name in events if name.startswith("edit")])
        tried = st.tuples(edit, command, st.lists(event, max_size=1), command)
        rounds |= tried.map(lambda r: [r[0], r[1], *r[2], ("revert",), r[3]])
    if "pass a night" in events:
        # Left to chance, a deploy seldom finds a node off, and more seldom still one that it can't start.
        at_dawn = _one_of(EVENTS, [name for name in _AT_DAWN if name in events])
        night = st.tuples(st.lists(event, max_size=1), st.lists(at_dawn, min_size=1, max_size=2), command)
        rounds |= night.map(lambda r: [("pass_a_night",), *r[0], *r[1], r[2]])
    first = command.map(lambda step: [step])
    if "empty a host" in events:
        # Left to chance, the queues have run dry before any job is taken back.
        race = _one_of(COMMANDS, [name for name in commands if "the queues move" in name])
        first |= st.tuples(_step("up"), EVENTS["empty a host"][1], race).map(list)
    steps = st.tuples(first, st.lists(rounds, min_size=3, max_size=6)).map(
        lambda drawn: [*drawn[0], *chain.from_iterable(drawn[1])]
    )
    return st.tuples(_first_configurations(mode), steps, st.integers(0, 9))
