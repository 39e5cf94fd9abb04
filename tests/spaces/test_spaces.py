"""Generated spaces, through the encodings and through the real trainer."""

import numpy as np
import pytest
from gymnasium import spaces

from briskrl import Callback, UserError, load_policy
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.observations import ObservationLayout
from briskrl.spaces.tree import describe, leaves, pick, rebuild
from tests import tasks
from tests.helpers import Watch


def random_space(generator, depth=0):
    def shape():
        return tuple(int(n) for n in generator.integers(1, 4, generator.integers(4)))

    kind = generator.integers(6 if depth < 3 else 4)
    if kind == 0:
        dtype = generator.choice(
            ["float16", "float32", "float64", "int8", "uint8", "int64", "bool"]
        )
        low = generator.integers(
            0 if dtype in ("uint8", "bool") else -9, 9 * (dtype != "bool") + 1, shape()
        )
        step = {"bool": 1, "f": 0.1 + 3 * generator.random()}.get(
            dtype if dtype == "bool" else dtype[0], 3
        )
        return spaces.Box(np.array(low, dtype), np.array(low + step, dtype), dtype=str(dtype))
    if kind == 1:
        return spaces.Discrete(
            int(generator.choice([1, 2, 7])), start=int(generator.integers(-5, 5))
        )
    if kind == 2:
        size = shape() or (2,)
        counts, starts = generator.integers(1, 5, size), generator.integers(-3, 3, size)
        return spaces.MultiDiscrete(counts, dtype=np.int16, start=starts)
    if kind == 3:
        return spaces.MultiBinary(shape() or 3)
    children = [random_space(generator, depth + 1) for _ in range(generator.integers(1, 4))]
    return (
        spaces.Tuple(children)
        if kind == 4
        else spaces.Dict(list(zip("zay", children, strict=False)))
    )


@pytest.mark.parametrize("seed", range(100))
def test_any_row_decodes_to_an_action_in_the_space(seed):
    generator = np.random.default_rng(seed)
    space = random_space(generator)
    layout = ActionLayout(space)
    rows = layout.draw_at_random(generator, 6, None)
    rows[:, len(layout.categories) :] *= np.array([0, 0.1, 1, 10, 1e6, 1e30], np.float32)[:, None]
    batch = layout.decode_batch(rows)
    for row, (action, quick) in enumerate(
        zip(layout.decode(rows), layout.decoder()(rows), strict=True)
    ):
        assert space.contains(action) and space.contains(quick)
        for path, leaf in leaves(space):
            assert pick(action, path).dtype == leaf.dtype
            assert np.array_equal(pick(action, path), pick(quick, path))
            assert np.array_equal(pick(action, path), pick(batch, path)[row])


@pytest.mark.parametrize("seed", range(100))
def test_an_observation_is_encoded_as_gymnasium_would_flatten_it(seed):
    space = random_space(np.random.default_rng(seed))
    space.seed(seed)
    assert rebuild(describe(space)) == space
    layout, observation = ObservationLayout(space, images="none"), space.sample()
    fields = layout.allocate(2)
    layout.writer(fields)(1, observation)
    for part in layout.parts:
        stored = fields[part.field][1, part.columns]
        if part.field == "index":
            stored = np.bincount(stored, minlength=layout.one_hot_size)[
                layout.one_hot_columns(part)
            ]
        expected = spaces.flatten(part.space, pick(observation, part.path))
        assert np.array_equal(stored, expected.astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_generated_spaces_train_and_predict(fit, seed):
    generator = np.random.default_rng(seed)
    observations, actions = random_space(generator), random_space(generator)
    settings = {"recurrent": bool(seed % 3 == 0), "eval_interval": 10**6, "eval_episodes": 2}
    settings["rollout_steps"] = 8
    run = fit(
        env=lambda: tasks.Strict(observations, actions), num_frames=1, encoder="mlp", **settings
    )
    assert run["backend"] == "fused"
    assert actions.contains(load_policy(run["dir"]).predict(observations.sample())[0])


@pytest.mark.slow
def test_blackjack_trains(fit):
    settings = {"eval_interval": 10**6, "eval_episodes": 400, "num_envs": 16, "learning_rate": 3e-3}
    assert fit(env="Blackjack-v1", num_frames=12_000, **settings)["eval/return"] > -0.2


@pytest.mark.slow
def test_a_dict_inside_a_dict_is_learnt_from(fit, pairing):
    class Nested(tasks.NameIt):
        inner = spaces.Dict(answer=spaces.Discrete(2, start=5), note=spaces.Text(4))
        observation_space = spaces.Dict(inner=inner, other=spaces.Box(0, 1, (2, 2)))

        def observe(self):
            return {"inner": {"answer": 5 + self.answer, "note": "hi"}, "other": np.eye(2)}

    settings = {"num_frames": 2048, "learning_rate": 3e-3, "eval_interval": 10**6}
    assert fit(env=Nested, **pairing, **settings)["eval/return"] == 1


def test_what_is_not_encoded_is_left_out_with_one_line(fit, capsys):
    fit(
        env="MiniGrid-Empty-5x5-v0",
        text_length=0,
        num_frames=1,
        eval_interval=10**6,
        eval_episodes=1,
    )
    lines = [line for line in capsys.readouterr().err.splitlines() if "left out" in line]
    assert len(lines) == 1 and "mission" in lines[0]


def test_a_million_states_are_stored_as_indices_and_told_apart(fit, backend):
    class Huge(tasks.NameIt):
        observation_space = spaces.Discrete(1_000_000)

        def observe(self):
            return (999_999, 999_999 - 1024)[self.answer]

    watch = Watch()
    settings = {"num_frames": 1536, "learning_rate": 1e-2, "eval_interval": 10**6}
    assert fit(env=Huge, backend=backend, callbacks=[watch], **settings)["eval/return"] == 1
    assert watch.run.rollouts.observations["index"].nbytes == 33 * 4 * 8
    assert sum(each.numel() for each in watch.run.agent.parameters()) < 300_000


def test_digits_give_every_value_its_own_code():
    layout = ObservationLayout(spaces.Discrete(5000, start=-7))
    fields = layout.allocate(5000)
    layout.write(fields, slice(None), np.arange(-7, 4993))
    assert len(np.unique(fields["index"], axis=0)) == 5000
    with pytest.raises(UserError, match="4993, outside Discrete"):
        layout.write(fields, 0, 4993)


def test_a_gaussian_starts_in_the_middle_of_its_bounds(fit):
    space = spaces.Box(np.float32([100, -np.inf]), np.float32([102, 5]))
    run = fit(env=lambda: tasks.Strict(action_space=space), learning_rate=0)
    assert load_policy(run["dir"]).predict([0.0])[0] == pytest.approx([101, 0], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "by", "recurrent"),
    [
        ("fused", "info", False),
        ("fused", "key", "lstm"),
        ("fused", "method", False),
        ("torch", "info", "lstm"),
        ("torch", "key", False),
        ("torch", "method", "lstm"),
    ],
)
def test_no_illegal_action_is_taken(fit, backend, by, recurrent):
    settings = {"eval_interval": 128, "eval_deterministic": by == "key", "num_frames": 256}
    settings |= {"num_workers": 2 * (by == "method" and not recurrent), "entropy_coef": 0.1}
    run = fit(env=lambda: tasks.Masked(by), backend=backend, recurrent=recurrent, **settings)
    assert run["loss/entropy"] <= np.log(2)
    env = tasks.Masked(by)
    observation, _ = env.reset(seed=0)
    masks = None if by == "key" else env.mask
    assert env.mask[load_policy(run["dir"]).predict(observation, action_masks=masks)[0]]


@pytest.mark.slow
def test_a_mask_with_no_legal_action_is_an_error_unless_the_episode_ends(fit, backend, num_workers):
    settings = {"backend": backend, "num_workers": num_workers}
    assert fit(env=lambda: tasks.Masked(empty_at=5), **settings)["train/length"] == 5
    with pytest.raises(UserError, match=r"Environment 0 .*leaves no legal action"):
        fit(env=lambda: tasks.Masked(empty_at=3), **settings)


def test_masks_can_be_ignored(fit):
    with pytest.raises(UserError, match="illegal action"):
        fit(env=tasks.Masked, use_action_masks=False)


def test_stacked_frames_use_the_newest_mask(fit):
    assert fit(env=lambda: tasks.Masked("key", choices=9), frame_stack=3)["train/length"] == 5


def test_an_array_that_the_environment_reuses_is_copied(fit):
    class Reusing(tasks.Task):
        def begin(self):
            self.array = getattr(self, "array", np.zeros(1, np.float32))

        def observe(self):
            self.array[0] = self.steps
            return self.array

    class Check(Callback):
        def on_rollout(self, run, rollouts):
            self.seen = rollouts.observations["vector"][:7, 0, 0].tolist()

    check = Check()
    fit(env=Reusing, num_frames=1, callbacks=[check])
    assert check.seen == [0, 1, 2, 3, 4, 0, 1]


def test_an_action_space_that_cannot_be_drawn_from_is_refused(fit):
    with pytest.raises(UserError, match="The action space has a Text at say"):
        fit(env=lambda: tasks.Strict(action_space=spaces.Dict(say=spaces.Text(3))))
