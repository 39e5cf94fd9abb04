"""The collector, the scheduler and the record of episodes, each built alone."""

import pickle

import numpy as np
import pytest

from briskrl.envs.crew import WorkerConfig
from briskrl.envs.pool import Pool
from briskrl.episodes import EpisodeSpec, SuccessCriterion
from briskrl.sampling.collector import ActionsNotFinite, Collector, cuts_after
from briskrl.sampling.episodes import EpisodeTracker
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import EpisodeEnd, Unroll
from briskrl.seeding import training_seed
from briskrl.spaces.layout import Encoding, Layout
from tests import tasks

LAYOUT = Layout(tasks.Task.observation_space, tasks.Task.action_space)
ACTIONS = np.zeros((2, 1), np.float32)


@pytest.fixture
def pool():
    """Two environments that count their steps, and are truncated after 3 and after 4."""
    pool = Pool(lambda rank, seed: tasks.Counting(3 + rank), 2, 0, Encoding(), WorkerConfig())
    yield pool
    pool.close()


@pytest.fixture
def scheduler(pool):
    scheduler = EpisodeScheduler(run_seed=5, rank=0, num_envs=2, seeded=True)
    for env in range(2):
        scheduler.plan(env, pool.buffers)
        pool.reset([env])
        scheduler.advance(env, pool.buffers)
    return scheduler


@pytest.fixture
def collector(pool, scheduler):
    return Collector(pool, pool.buffers, scheduler, Unroll.allocate(LAYOUT, 4, range(2)))


def play(collector, cuts=None):
    pauses = list(collector.play(lambda step: ACTIONS, cuts or {}))
    assert len(pauses) == collector.step == 4
    return collector.unroll


def finals(unroll):
    return [(end.step, end.env, end.final["vector"].item(), end.is_cut) for end in unroll.endings]


def test_an_unroll_has_the_steps_and_the_true_last_observations(collector):
    unroll = play(collector)
    assert unroll.observations["vector"][..., 0].T.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert np.argwhere(unroll.truncated).tolist() == [[2, 0], [3, 1]]
    assert finals(unroll) == [(2, 0, 3, False), (3, 1, 4, False)]
    unroll = play(collector)
    assert np.argwhere(unroll.starts).tolist() == [[0, 1], [2, 0], [4, 1]]
    assert [end.spec.seed for end in unroll.endings] == [training_seed(5, 0, e, 2) for e in (0, 1)]


@pytest.mark.parametrize(
    ("cuts", "expected", "left"),
    [
        ({1: 1}, [(1, 1, 2, True), (2, 0, 3, False)], {}),
        ({0: 2, 1: 3}, [(2, 0, 3, False), (3, 1, 4, False)], {}),
        ({0: 3, 7: 9}, [(2, 0, 3, False), (3, 1, 4, False)], {7: 5}),
    ],
    ids=["within the episode", "at its own end", "after it"],
)
def test_only_a_first_episode_is_cut(collector, cuts, expected, left):
    unroll = play(collector, cuts)
    assert (finals(unroll), cuts_after(unroll, cuts)) == (expected, left)


def test_actions_that_are_not_finite_never_reach_the_environments(collector, pool):
    with pytest.raises(ActionsNotFinite) as caught:
        list(collector.play(lambda step: ACTIONS if step < 2 else None, {}))
    assert (collector.step, pool.get_attr("steps")) == (2, [2, 2])
    assert "not finite" in str(pickle.loads(pickle.dumps(caught.value)))


def test_a_branch_schedules_what_the_trunk_would_and_can_be_adopted(scheduler, pool):
    twin, other = scheduler.branch(1), scheduler.branch(2)
    for each in (scheduler, twin, twin, scheduler):
        each.advance(1, pool.buffers)
    assert other.state_dict()["next"] != scheduler.state_dict()["next"]
    other.adopt(twin.assignments(range(1, 2)))
    assert other.assignments(range(2)) == scheduler.assignments(range(2))


def test_a_change_of_task_holds_from_the_next_reset_and_keeps_the_seed(scheduler, pool):
    seeds = pool.buffers.seeds.tolist()
    scheduler.set_mixture([(0, 0.0), (3, 1.0)])
    scheduler.redraw_tasks(range(2), pool.buffers)
    assert (pool.buffers.seeds.tolist(), pool.buffers.tasks.tolist()) == (seeds, [3, 3])
    assert [spec.task for spec in scheduler.playing] == [0, 0] and scheduler.is_independent
    scheduler.set_mixture([(0, 0.5), (3, 0.5)])
    assert not scheduler.is_independent


def unroll_of(games, rewards, actions, ends, **kind):
    unroll = Unroll.allocate(LAYOUT, len(rewards), range(rewards.shape[1]))
    unroll.envs, unroll.rewards[:], unroll.actions[..., 0] = games, rewards, actions
    unroll.endings = [
        EpisodeEnd(step, games[index], EpisodeSpec(seed=0), {}, {}, **kind)
        for step, index in np.argwhere(ends).tolist()
    ]
    return unroll


@pytest.mark.parametrize("seed", range(10))
def test_episodes_add_up_however_the_steps_are_split_and_across_a_resume(seed):
    generator, steps, games = np.random.default_rng(seed), 40, 3
    rewards, actions = generator.integers(9, size=(2, steps, games))
    ends = generator.random((steps, games)) < 0.1
    expected = []
    for game in range(games):
        stops = np.flatnonzero(ends[:, game]) + 1
        for first, stop in zip([0, *stops], stops, strict=False):
            taken = actions[first:stop, [game]].tolist()
            expected.append((stop - first, rewards[first:stop, game].sum(), taken))

    def new_tracker():
        return EpisodeTracker(games, SuccessCriterion(None), keeps_actions=True)

    tracker, found = new_tracker(), []
    for share in (range(2), range(2, 3)):  # at different paces, as asynchronous workers go
        for rows in np.split(np.arange(steps), np.unique(generator.integers(1, steps, 6))):
            pieces = (each[rows][:, share] for each in (rewards, actions, ends))
            for each in tracker.record(unroll_of(share, *pieces)).values():
                found.append((each.length, each.return_, tracker.actions_of(each).tolist()))
            if generator.random() < 0.5:
                state, tracker = tracker.state_dict(), new_tracker()
                tracker.load_state_dict(state)
    assert sorted(found) == sorted(expected)
    assert tracker.clocks.tolist() == [steps] * games


@pytest.mark.parametrize(("kind", "void"), [("is_void", [1, 1, 0]), ("is_cut", [0, 0, 0])])
def test_void_and_cut_episodes_are_not_reported_nor_carried_on(kind, void):
    tracker, ones = EpisodeTracker(1, SuccessCriterion(None), keeps_actions=False), np.ones((3, 1))
    unroll = unroll_of(range(1), ones, ones, [[0], [1], [0]], **{kind: True})
    assert (tracker.record(unroll), unroll.void[:, 0].tolist()) == ({}, void)
    (episode,) = tracker.record(unroll_of(range(1), ones, ones, [[1], [0], [0]])).values()
    assert (episode.length, episode.return_, tracker.actions_of(episode)) == (2, 2, None)


def test_the_actions_of_a_very_long_episode_are_not_kept(monkeypatch):
    monkeypatch.setattr(EpisodeTracker, "LONGEST", 4)
    tracker, ones = EpisodeTracker(2, SuccessCriterion(None), keeps_actions=True), np.ones((3, 2))
    for _ in range(3):
        tracker.record(unroll_of(range(2), ones, ones, [[0, 1], [0, 0], [0, 0]]))
    long, short = tracker.actions_so_far()
    assert long is None and short.shape == (2, 1)
