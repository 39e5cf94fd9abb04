"""Each kind of policy, against torch's distributions and its own samples."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from briskrl import Agent, Noise, UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import NoiseProcess

BOX = spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5]))
KINDS = {
    "gaussian": {},
    "state-dependent": {"state_dependent_std": True},
    "gsde": {"exploration": "gsde", "log_std_init": -1.5},
    "squashed": {"action_distribution": "squashed", "state_dependent_std": True},
    "squashed gsde": {"action_distribution": "squashed", "exploration": "gsde", "log_std_init": -1},
    "beta": {"action_distribution": "beta"},
}


def policy_and_noise(options, count, actions=BOX):
    """Return the policy of one observation, many times over."""
    torch.manual_seed(0)
    layout = Layout(spaces.Box(-1, 1, (3,)), actions)
    agent = Agent(layout, actor_widths=[8], orthogonal_init=False, **options)
    agent.requires_grad_(False).actor[-1].weight *= 3
    observations = {"vector": torch.tensor([[0.5, -1, 1]]).expand(count, -1)}
    policy = agent(observations, torch.zeros(count, 0), torch.zeros(count).bool()).policy
    return policy, torch.from_numpy(agent.noise_layout.draw(np.random.default_rng(0), count))


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_samples_densities_entropy_and_deviation_agree(options):
    policy, noise = policy_and_noise(options, 40_000)
    actions, reference = policy.sample(noise), policy.as_torch(0)
    for ours, theirs in zip(actions.T, reference.sample((40_000,)).T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3
    log_probs = policy.log_prob(actions)
    torch.testing.assert_close(log_probs[:99], reference.log_prob(actions[:99]), atol=2e-3, rtol=0)
    assert policy.entropy()[0].item() == pytest.approx(-log_probs.mean().item(), abs=0.02)
    deviations = policy.stddev().expand(40_000, 2)[0]
    torch.testing.assert_close(deviations, actions.std(dim=0), rtol=0.02, atol=0)


@pytest.mark.parametrize("kind", ["squashed", "beta"])
def test_bounded_values_stay_inside_and_are_finite_on_the_bounds(kind):
    mixed = spaces.Tuple([spaces.Discrete(3), BOX])
    policy, noise = policy_and_noise({"action_distribution": kind, "log_std_init": 3}, 999, mixed)
    actions = torch.cat([policy.sample(noise), policy.mode()])
    assert all(BOX.contains(row) for row in actions[:, 1:].numpy())
    assert set(actions[:, 0].tolist()) == {0, 1, 2}
    assert policy.log_prob(torch.tensor([[0, -1, 2.5]]).expand(999, -1)).isfinite().all()


def test_a_betas_mode_is_its_likeliest_action():
    policy, noise = policy_and_noise(KINDS["beta"], 999)
    assert (policy.log_prob(policy.mode()) >= policy.log_prob(policy.sample(noise))).all()


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        (spaces.Discrete(2), {"exploration": "gsde"}, "exploration=gsde is for Box actions"),
        (spaces.Box(0, np.inf, (1,)), KINDS["squashed"], "needs finite bounds"),
        (BOX, KINDS["beta"] | {"exploration": "colored"}, "colored is for a Gaussian"),
        (BOX, KINDS["gsde"] | KINDS["state-dependent"], "Leave state_dependent_std out"),
    ],
)
def test_what_cannot_go_together_is_refused(actions, options, message):
    with pytest.raises(UserError, match=message):
        policy_and_noise(options, 1, actions)


def test_held_noise_changes_at_its_interval_and_with_each_rollout():
    def changes(held):
        process = NoiseProcess(Noise(1, 2, held=held), np.random.default_rng(0), 3)
        noise = np.concatenate([process.draw(10), process.draw(10)])
        assert np.diff(noise[..., 0], axis=0).all()  # a choice's noise is always new
        return (np.flatnonzero(np.diff(noise[:, 0, 1])) + 1).tolist()

    assert changes(4) == [4, 8, 10, 14, 18] and changes(None) == [10]


@pytest.mark.parametrize("beta", [0.5, 1, 2])
def test_colored_noise_has_its_spectrum_across_rollouts_and_a_variance_of_one(beta):
    process = NoiseProcess(Noise(normals=2, beta=beta), np.random.default_rng(0), 400)
    noise = np.concatenate([process.draw(8) for _ in range(125)])
    power = (np.abs(np.fft.rfft(noise, axis=0)) ** 2).mean(axis=(1, 2))[1:]
    slope = np.polyfit(np.log(np.arange(1, 501)), np.log(power), 1)[0]
    assert slope == pytest.approx(-beta, abs=0.02) and noise.std() == pytest.approx(1, abs=0.05)
