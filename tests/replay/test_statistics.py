from types import SimpleNamespace

import numpy as np
import pytest

from briskrl.distributed import ProcessGroup
from briskrl.networks.normalizers import ObservationNormalizer, RewardNormalizer
from briskrl.replay.statistics import NormalizerFeed
from briskrl.storage.checkpoints import pack, unpack
from tests.replay.reference import ACHIEVED, DESIRED, GAMMA, World, assert_close, build, seeds


def assert_moments(normalizer, samples):
    assert normalizer.count == len(samples)
    if samples:
        assert_close(normalizer.mean, np.mean(samples, axis=0, dtype=float))
        assert_close(normalizer.variance, np.var(samples, axis=0, dtype=float))


def plain_samples(world, has_hindsight):
    """Return each step's vector, and the discounted sum of its episode's rewards so far."""
    vectors, sums = [], []
    for episode, step in world.steps.values():
        vectors.append(vector := episode.observations[step]["vector"])
        if has_hindsight:
            vectors.append(vector.copy())
            vectors[-1][DESIRED] = vector[ACHIEVED]
        sums.append(sum(GAMMA**age * each for age, each in enumerate(episode.rewards[step::-1])))
    return vectors, sums


@pytest.mark.parametrize("goals", [0, 4], ids=["plain", "hindsight"])
def test_the_normalisers_take_in_each_step_once_also_across_a_resume(goals):
    for seed in seeds(4):
        world = World.at_random(seed, padding="any" if seed % 2 else None)
        # Between two merges no more comes than fits: 2 steps, in each of 3 columns, in 4 slots.
        buffer = build(world, 26, goals=goals)
        feed = NormalizerFeed(buffer, ProcessGroup())
        agent = SimpleNamespace(
            obs_normalizer=ObservationNormalizer(5), reward_normalizer=RewardNormalizer()
        )
        for turn in range(24):
            if turn % 6:
                world.feed(buffer, steps=2)
            if turn % 5 == 4:
                state, feed = (
                    unpack(pack(feed.state_dict())),
                    NormalizerFeed(buffer, ProcessGroup()),
                )
                feed.load_state_dict(state)
            feed.merge_into(agent)
        vectors, sums = plain_samples(world, goals)
        assert_moments(agent.obs_normalizer, vectors)
        assert_moments(agent.reward_normalizer, sums)


@pytest.mark.parametrize("observations", [True, False])
@pytest.mark.parametrize("rewards", [True, False])
def test_an_agent_may_lack_either_normaliser(observations, rewards):
    world = World(0, 2)
    buffer = build(world, 60)
    feed = NormalizerFeed(buffer, ProcessGroup())
    agent = SimpleNamespace(
        obs_normalizer=ObservationNormalizer(5) if observations else None,
        reward_normalizer=RewardNormalizer() if rewards else None,
    )
    for _ in range(3):
        world.feed(buffer, steps=7)
    feed.merge_into(agent)
    for normalizer, samples in zip(vars(agent).values(), plain_samples(world, False), strict=True):
        if normalizer:
            assert_moments(normalizer, samples)


def test_steps_that_left_the_ring_before_a_merge_are_passed_over():
    world = World(0, 2)
    buffer = build(world, 10)
    feed = NormalizerFeed(buffer, ProcessGroup())
    agent = SimpleNamespace(obs_normalizer=ObservationNormalizer(5), reward_normalizer=None)
    world.feed(buffer, steps=25)
    feed.merge_into(agent)
    steps = [world.steps[number] for number in world.held_steps(10)]
    assert_moments(agent.obs_normalizer, [each.observations[at]["vector"] for each, at in steps])
