import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl.rollouts import RolloutStorage, gae, vtrace
from briskrl.spaces.layout import Layout


def column(*values):
    return torch.tensor(values)[:, None]


def storage(steps, num_envs, state_size=0):
    layout = Layout(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    return RolloutStorage(steps, num_envs, layout, state_size, torch.device("cpu"))


def test_gae_by_hand():
    advantages = gae(
        rewards=column(1.0, 2.0, 3.0, 4.0),
        values=column(10.0, 20.0, 30.0, 40.0, 50.0),
        final_values=column(0.0, 8.0, 0.0, 0.0),
        terminated=column(False, False, True, False),
        truncated=column(False, True, False, False),
        gamma=0.5,
        gae_lambda=0.5,
    )
    # The deltas are 1 + 10 - 10, 2 + 4 - 20, 3 - 30 and 4 + 25 - 40.
    assert advantages.flatten().tolist() == [1 - 14 / 4, -14, -27, -11]


@pytest.mark.parametrize("seed", range(10))
def test_gae_equals_the_papers_sum(seed):
    generator = np.random.default_rng(seed)
    steps, (gamma, trace) = generator.integers(1, 70), generator.choice([0, 0.9, 0.99, 1], 2)
    rewards, values, finals = generator.normal(size=(3, steps + 1))
    terminated, truncated = generator.random((2, steps)) < 0.05
    expected = np.zeros(steps)
    for first in range(steps):
        for t in range(first, steps):
            following = 0 if terminated[t] else finals[t] if truncated[t] else values[t + 1]
            expected[first] += (gamma * trace) ** (t - first) * (
                rewards[t] + gamma * following - values[t]
            )
            if terminated[t] or truncated[t]:
                break
    arrays = rewards[:-1], values, finals[:-1], terminated, truncated
    found = gae(*(torch.tensor(each)[:, None] for each in arrays), float(gamma), float(trace))
    assert found.flatten().numpy() == pytest.approx(expected, abs=1e-5)


def test_discounted_rewards_carry_over_and_restart():
    rollouts = storage(3, 1)
    rollouts.rewards[:] = 1
    rollouts.starts[2] = True
    rollouts.carried[:] = 4
    assert rollouts.discounted_rewards(0.5).flatten().tolist() == [3, 2.5, 1]
    assert rollouts.carried == 1


@pytest.mark.parametrize(("size", "sizes"), [(4, [4, 4, 2]), (10 / 3, [3, 4, 3]), (10, [10])])
def test_minibatches_hold_each_step_once(size, sizes):
    found = [each.rows for each in storage(5, 2).minibatches(size, np.random.default_rng(0))]
    assert [len(rows) for rows in found] == sizes
    assert sorted(np.concatenate(found)) == list(range(10))


@pytest.mark.parametrize(
    ("steps", "num_envs", "size"), [(8, 4, 16), (8, 1, 2), (7, 3, 3), (8, 3, 12)]
)
def test_recurrent_minibatches_are_sequences_that_cover_the_rollout(steps, num_envs, size):
    seen = set()
    for rows, sequences, *_ in storage(steps, num_envs, 2).minibatches(
        size, np.random.default_rng(0)
    ):
        assert (np.diff(rows.reshape(-1, sequences), axis=0) == num_envs).all()
        seen.update(rows)
    assert seen == set(range(steps * num_envs))


@pytest.mark.parametrize("state_size", [0, 2])
def test_void_steps_are_never_scored(state_size):
    rollouts = storage(4, 2, state_size)
    rollouts.void[1, 0] = rollouts.void[:, 1] = True
    minibatches = rollouts.minibatches(4, np.random.default_rng(0))
    scored = [rows if real is None else rows[real] for rows, _, real, _ in minibatches]
    assert sorted(np.concatenate(scored)) == [0, 4, 6]


def random_steps(seed):
    generator = np.random.default_rng(seed)
    steps = int(generator.integers(1, 25))
    rewards, finals, log_rhos = generator.normal(size=(3, steps, 1))
    terminated, truncated = generator.random((2, steps, 1)) < 0.15
    arrays = rewards, generator.normal(size=(steps + 1, 1)), finals, terminated, truncated, log_rhos
    return [torch.from_numpy(array) for array in arrays]


def paper_vtrace(rewards, values, finals, terminated, truncated, log_rhos, gamma, lam, limits):
    """Equation 1 of the paper as a sum of products, cut at each episode's end."""
    steps, ratios = len(rewards), np.exp(log_rhos)
    rho, c = np.minimum(limits[0], ratios), lam * np.minimum(limits[1], ratios)
    following = [
        0 if terminated[t] else finals[t] if truncated[t] else values[t + 1] for t in range(steps)
    ]
    targets = values.copy()
    for s in range(steps):
        for t in range(s, steps):
            delta = rho[t] * (rewards[t] + gamma * following[t] - values[t])
            targets[s] += gamma ** (t - s) * np.prod(c[s:t]) * delta
            if terminated[t] or truncated[t]:
                break
    ahead = np.where(terminated | truncated, following, lam * targets[1:] + (1 - lam) * values[1:])
    return rho * (rewards + gamma * ahead - values[:-1]), targets[:-1]


@pytest.mark.parametrize("seed", range(30))
def test_vtrace_equals_the_papers_formula(seed):
    steps, settings = (
        random_steps(seed),
        (0.9, (1, 0.7)[seed % 2], ((1, 1), (2, 0.8))[seed % 3 > 0]),
    )
    expected = paper_vtrace(*(each.flatten().numpy() for each in steps), *settings)
    for ours, theirs in zip(vtrace(*steps, *settings), expected, strict=True):
        np.testing.assert_allclose(ours.flatten(), theirs, atol=1e-5)


def test_on_policy_vtrace_is_the_n_step_return_and_gae():
    rewards, values = torch.tensor([[1.0], [2], [4]]), torch.tensor([[9.0], [9], [9], [8]])
    never, zeros = torch.zeros(3, 1, dtype=torch.bool), torch.zeros(3, 1)
    _, targets = vtrace(rewards, values, zeros, never, never, zeros, 0.5, 1, (1, 1))
    assert targets.flatten().tolist() == [1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4]
    *steps, log_rhos = random_steps(0)
    advantages, _ = vtrace(*steps, 0 * log_rhos, 0.9, 0.8, (1, 1))
    torch.testing.assert_close(advantages, gae(*steps, 0.9, 0.8))


@pytest.mark.parametrize("seed", range(10))
def test_lagged_columns_carry_on_from_their_own_environments(seed):
    generator, rollouts, running = np.random.default_rng(seed), storage(5, 4), np.zeros(4)
    for _ in range(3):
        rollouts.env_ids = generator.integers(4, size=4)
        rollouts.rewards[:] = torch.tensor(generator.normal(size=(5, 4)))
        rollouts.starts[:] = torch.tensor(generator.random((6, 4)) < 0.1)
        expected = np.zeros((5, 4))
        for column, env in enumerate(rollouts.env_ids):
            for step in range(5):
                before = 0 if rollouts.starts[step, column] else running[env]
                expected[step, column] = running[env] = (
                    0.9 * before + rollouts.rewards[step, column]
                )
        rollouts.carry_between_columns(0.9)
        np.testing.assert_allclose(rollouts.discounted_rewards(0.9), expected, atol=1e-5)
