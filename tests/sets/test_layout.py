import gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from briskrl import UserError
from briskrl.envs.adapters.old_gym import convert_space
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.sets import TooManyElements, is_one_value
from tests.sets.tasks import JOB, MIXED

PAIR = spaces.Box(0, 9, (2,))
GRAPH = spaces.Graph(PAIR, spaces.Discrete(2))
NODES = np.ones((3, 2))


def layout_of(space, actions=4, **encoding):
    return Layout(space, spaces.Discrete(actions), Encoding(**{"ignore_keys": ()} | encoding))


def written(space, *observations):
    layout = layout_of(space).observations
    fields = layout.allocate(1)
    for each in observations:
        layout.write(fields, 0, each)
    return {name.rpartition("/")[2]: field[0] for name, field in fields.items()}


@pytest.mark.parametrize(
    "value",
    [([1, 2], [3, 4]), [np.array([1.0, 2]), np.array([3.0, 4])], np.array([[1, 2], [3, 4]])],
)
@pytest.mark.parametrize("stack", [False, True])
def test_a_sequence_is_padded_with_zeros_whatever_holds_it(value, stack):
    fields = written(spaces.Sequence(PAIR, stack=stack), np.ones((7, 2)), value)
    assert fields["vector"].tolist() == [[1, 2], [3, 4], *[[0, 0]] * 6]
    assert fields["mask"].tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize("element", [JOB, spaces.Tuple([PAIR, spaces.Discrete(3)])])
def test_stacked_elements_are_stored_as_listed_ones(element):
    stacked = spaces.Sequence(element, stack=True, seed=3)
    value = stacked.sample(mask=(5, None))
    listed = list(iterate(stacked.stacked_feature_space, value))
    ours, theirs = written(stacked, value), written(spaces.Sequence(element), listed)
    assert ours["mask"].sum() == 5 and all(np.array_equal(ours[k], theirs[k]) for k in theirs)


@pytest.mark.parametrize("empty", [(), [], np.zeros((0, 2)), np.array([])])
def test_a_sequence_may_be_empty(empty):
    fields = written(spaces.Sequence(PAIR), np.ones((3, 2)), empty)
    assert not fields["mask"].any() and not fields["vector"].any()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Sequence(PAIR), [[1, 2], [3]], "ragged"),
        (spaces.Sequence(PAIR), [[1, 2, 3]], r"has shape \(1, 3\)"),
        (spaces.Sequence(PAIR), None, "is missing"),
        (spaces.Sequence(JOB), [{"size": [0, 0]}], "like elements"),
        (spaces.Sequence(JOB), [{"size": [0, 0], "kind": 0}], r"observation\[kind\] is 0, outside"),
        (GRAPH, NODES, "GraphInstance"),
        (GRAPH, spaces.GraphInstance(NODES, [0], [[0, 3]]), "there are 3 nodes"),
        (GRAPH, spaces.GraphInstance(NODES, [0], [[-1, 0]]), "there are 3 nodes"),
        (GRAPH, spaces.GraphInstance(NODES, [0], [[0.5, 1]]), "whole numbers"),
        (GRAPH, spaces.GraphInstance(NODES, [0] * 3, [[0, 1, 2]] * 2), r"needs \(edges, 2\)"),
        (GRAPH, spaces.GraphInstance(NODES, [0, 1], [[0, 1]]), "1 rows, for 2 edges"),
        (GRAPH, spaces.GraphInstance(NODES, [0], None), "0 rows, for 1 edges"),
        (
            spaces.Graph(PAIR, None),
            spaces.GraphInstance(NODES, [1], [[0, 1]]),
            "edge_space is None",
        ),
    ],
)
def test_a_malformed_value_is_refused_with_its_cause(space, value, message):
    with pytest.raises(UserError, match=message):
        written(space, value)


def test_no_element_is_cut_off():
    with pytest.raises(TooManyElements, match=r"9 elements.*room for 8.*max_entities=18"):
        written(spaces.Sequence(PAIR), np.ones((9, 2)))


def test_a_layout_is_restored_and_its_signature_ignores_the_capacity():
    layout = layout_of(MIXED, choose_from="jobs")
    larger = Layout.from_state_dict(layout.with_capacities({"jobs": 30}).state_dict())
    assert larger.observation_space == MIXED and larger.signature() == layout.signature()
    assert larger.observations.fields["mask"][0] == (30,) and larger.actions.categories == (30,)
    assert layout_of(MIXED).signature() != layout.signature()


def test_what_earlier_releases_left_out_is_still_left_out():
    assert layout_of(MIXED, ignore_keys="unsupported").observations.ignored == [("jobs",), ("net",)]


@pytest.mark.parametrize(
    ("space", "encoding", "message"),
    [
        (MIXED, {"choose_from": "job"}, "Did you mean jobs"),
        (MIXED, {"choose_from": "clock"}, "has jobs, net"),
        (MIXED, {"choose_from": "jobs", "critic_only_keys": ["jobs"]}, "hides that"),
        (MIXED, {"choose_from": "jobs", "observe_previous_action": True}, "earlier set"),
        (spaces.Sequence(spaces.Sequence(PAIR)), {}, "has a Sequence"),
        (spaces.Sequence(spaces.Text(4)), {}, "has a Text"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(space, encoding, message):
    with pytest.raises(UserError, match=message):
        layout_of(space, **encoding)


@pytest.mark.parametrize(
    ("count", "mask", "expected"),
    [
        (2, None, [True, True]),
        (2, [0, 1], [False, True]),
        (2, [0, 1, 0, 0], [False, True]),
        (0, [0, 0, 0, 0], [True]),
        (2, [0, 1, 0, 1], "element that stands for waiting"),
        (2, [0, 0], "no legal action"),
        (2, [1], "For each of the 2 elements"),
        (5, None, "only 4 choices"),
    ],
)
def test_which_elements_are_legal(count, mask, expected):
    choosing = layout_of(MIXED, choose_from="jobs").choosing
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            choosing.legal(count, mask, 4)
    else:
        assert choosing.legal(count, mask, 4).tolist() == expected


@pytest.mark.parametrize(
    "space",
    [
        *(spaces.Sequence(x, stack=y) for x in (PAIR, JOB, spaces.Discrete(3)) for y in (0, 1)),
        spaces.Sequence(spaces.Box(0, 1, (1,))),
        spaces.Sequence(spaces.Tuple([PAIR, PAIR]), stack=True),
        spaces.Tuple([spaces.Sequence(PAIR), PAIR]),
        GRAPH,
        MIXED,
    ],
    ids=str,
)
def test_one_observation_is_told_from_a_list_of_them(space):
    space.seed(0)
    for _ in range(30):
        values = [space.sample(), space.sample()]
        assert is_one_value(space, values[0]) and not is_one_value(space, values)


def test_the_spaces_of_gym_are_converted():
    old = gym.spaces.Box(0, 9, (2,))
    assert convert_space(gym.spaces.Sequence(old)) == spaces.Sequence(PAIR)
    assert convert_space(gym.spaces.Graph(old, gym.spaces.Discrete(2))) == GRAPH
