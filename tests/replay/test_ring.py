import numpy as np
import pytest
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.replay.ring import Ring, RingShape
from briskrl.spaces.layout import Layout
from tests.replay.reference import (
    CPU,
    FRAMES,
    NUMBER,
    World,
    build,
    check_sequences,
    check_transitions,
    drawable,
    read,
    seeds,
    whole_sequences,
)


def squashed(rewards):
    """It is not linear, and not 0 at 0, so it shows if a sum is scaled or a non-step counts."""
    return 3 * rewards / (1 + abs(rewards)) + 0.25


def follow(world, rollouts=14, scale=None, steps=None, n_step=None):
    """After each rollout, exactly the steps that fit are drawable, and their samples are right."""
    random = world.random
    buffer = build(world, int(random.integers(6, 30)), n_step or int(random.choice([1, 2, 3, 5])))
    for _ in range(rollouts):
        world.feed(buffer, steps=steps)
        assert check_transitions(world, buffer, scale) == world.held_steps(buffer.ring.shape.length)
    return buffer


def test_a_time_limit_bootstraps_from_the_final_observation_and_a_termination_does_not():
    world = World(0, 1, ends=0)
    buffer, rollouts = build(world, 20, n_step=2), world.play(5)
    rollouts.observations["vector"][:, 0, NUMBER] = rollouts.rewards.new_tensor([1, 2, 3, 4, 5, 6])
    rollouts.rewards[:, 0] = rollouts.rewards.new_tensor([1, 10, 100, 1000, 10000])
    rollouts.truncated[1] = rollouts.terminated[3] = rollouts.starts[2] = rollouts.starts[4] = True
    lasts = world.layout.observations.allocate(2)
    lasts["vector"][:, NUMBER] = 20, 40
    rollouts.store_last_observations(np.array([1, 3]), lasts)
    buffer.add(rollouts)
    batch = read(buffer, {"rows": drawable(buffer)})
    assert batch.observations["vector"][:, NUMBER].tolist() == [1, 2, 3, 4, 5]
    assert batch.next_observations["vector"][:, NUMBER].tolist() == [20, 20, 40, 40, 6]
    assert batch.returns.tolist() == pytest.approx([10, 10, 1000, 1000, 10000])
    assert batch.discounts.tolist() == pytest.approx([0.81, 0.9, 0, 0, 0.9])
    assert buffer.frames == 5


@pytest.mark.parametrize("num_envs", [1, 3])
def test_exactly_the_steps_that_fit_are_drawable_and_each_gives_its_n_step_return(num_envs):
    for seed in seeds(8):
        follow(World.at_random(seed, num_envs=num_envs, is_lagged=False))


@pytest.mark.parametrize("steps", [1, 3])
def test_one_environment_in_long_episodes_goes_round_the_ring(steps):
    """Most of these rollouts are copied as slices, over whatever flags were there before."""
    for seed in seeds(3):
        follow(World(seed, 1, ends=0.1, voids=0.03, restarts=0.04), 75 // steps, steps=steps)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_episodes_may_all_be_one_step_long(num_envs):
    for seed in seeds(2):
        follow(World(seed, num_envs, ends=1))


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_termination_without_a_reset_ends_the_return_too(num_envs):
    for seed in seeds(2):
        world = World(seed, num_envs, ends=0.3)
        world.resets_at_termination = False
        follow(world, n_step=3, steps=1 if seed % 2 else None)


def test_a_rollout_that_is_all_void_adds_nothing():
    assert follow(World(0, 2, voids=1), rollouts=3).size == 0


@pytest.mark.parametrize("num_envs", [1, 4])
def test_lagged_columns_join_their_own_environments_episode_unless_one_was_dropped(num_envs):
    for seed in seeds(5):
        follow(World.at_random(seed, num_envs=num_envs, is_lagged=True))


def test_the_reward_scale_is_applied_to_each_reward():
    for seed in seeds(3):
        follow(World.at_random(seed), scale=squashed, n_step=4)


def test_each_observation_is_stored_once():
    for seed in seeds(5):
        world = World.at_random(seed)
        buffer = build(world, 200)
        for _ in range(6):
            world.feed(buffer, steps=4)
        stored = buffer.ring.slots.tensors["vector"][:, NUMBER]
        episodes = [episode for each in world.episodes for episode in each]
        seen = [each["vector"][NUMBER] for episode in episodes for each in episode.observations]
        assert sorted(stored[stored > 0].tolist()) == sorted(seen)


@pytest.mark.parametrize("padding", ["reset", "zeros", "any"])
def test_stacks_come_back_whole_from_frames_that_are_stored_once(padding):
    for seed in seeds(5):
        ring = follow(World.at_random(seed, padding=padding)).ring
        assert ring.slots.tensors["image0"].shape == (ring.shape.capacity, 2, 2)


def test_images_are_stored_whole_unless_their_first_axis_is_the_stack():
    world = World(0, 2, padding="any")
    for frame_stack in 1, FRAMES + 1:
        ring = Ring(RingShape(world.layout, 2, 20, frame_stack=frame_stack), CPU)
        assert ring.slots.tensors["image0"].shape == (40, FRAMES, 2, 2)


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("frame", [0, FRAMES - 2])
def test_a_stack_that_does_not_repeat_the_frames_before_it_is_refused(num_envs, frame):
    world = World(0, num_envs, ends=0, padding="reset")
    buffer = build(world, 30)
    world.feed(buffer, steps=2)
    rollouts = world.play(3)
    rollouts.observations["image0"][-1, -1, frame, 1, 1] ^= 1
    with pytest.raises(UserError, match=rf"frame_stack={FRAMES} .* does not repeat the frames"):
        buffer.add(rollouts)


def test_a_million_atari_frames_take_under_eight_gigabytes():
    layout = Layout(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18))
    assert 84 * 84 * 10**6 < RingShape(layout, 8, 125_000, frame_stack=4).nbytes < 8e9


def test_the_size_in_bytes_is_what_the_ring_allocates():
    ring = build(World(0, 3, padding="any"), 40, sequences=(1, 2, 1)).ring
    assert ring.shape.nbytes == sum(each.nbytes for each in ring.slots.tensors.values())


@pytest.mark.parametrize("padding", [None, "any"])
def test_exactly_the_whole_sequences_are_drawable_and_each_is_as_it_was_played(padding):
    for seed in seeds(8):
        world = World.at_random(seed, padding=padding)
        burn_in, steps, stride, n_step = world.random.integers([0, 1, 1, 1], [4, 7, 5, 4]).tolist()
        length = int(world.random.integers(10, 45))
        buffer = build(world, length, n_step, sequences=(burn_in, steps, stride))
        for _ in range(14):
            world.feed(buffer)
            held = check_sequences(world, buffer, squashed if seed % 2 else None)
            assert held == whole_sequences(world, buffer.ring.shape)
