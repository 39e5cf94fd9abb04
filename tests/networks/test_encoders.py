from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from briskrl import UserError, load_policy
from briskrl.networks.images import channels_first
from tests import tasks
from tests.helpers import Watch, checkpoint_of

LEARN = {"num_frames": 768, "learning_rate": 1e-3, "eval_interval": 10**6, "num_threads": 1}


class Picture(tasks.NameIt):
    """Lights its first or its second half, and pays for saying which."""

    def __init__(self, shape, dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255, shape, dtype)

    def observe(self):
        space = self.observation_space
        picture = np.zeros(space.shape, space.dtype)
        np.array_split(picture.reshape(-1), 2)[self.answer][:] = 200
        return picture


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "encoder", "kind"),
    [
        ((60, 60, 3), "auto", "nature"),
        ((3, 60, 60), "auto", "nature"),
        ((7, 7, 3), "auto", "grid"),
        ((20, 31), "auto", "grid"),
        ((1, 9, 9), "impala", "impala"),
    ],
)
def test_images_are_stored_as_bytes_and_learnt_from(fit, shape, encoder, kind):
    watch = Watch()
    run = fit(
        env=lambda: Picture(shape), encoder=encoder, normalize_obs=True, callbacks=[watch], **LEARN
    )
    assert run["eval/return"] == 1
    assert watch.run.agent.encoder.images["image0"].kind == kind
    assert watch.run.rollouts.observations["image0"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((84, 84), (1, 84, 84)),
        ((4, 84, 84), (4, 84, 84)),
        ((210, 160, 3), (3, 210, 160)),
        ((3, 48, 64), (3, 48, 64)),
        ((7, 7, 20), (20, 7, 7)),
        ((17, 8, 8), (17, 8, 8)),
        ((4, 60, 60, 3), (12, 60, 60)),
        ((4, 3, 60, 60), (12, 60, 60)),
    ],
)
def test_the_channels_are_found(shape, expected):
    assert channels_first(torch.zeros(2, *shape)).shape == (2, *expected)


def test_each_key_of_a_dict_gets_its_own_encoder(fit):
    parts = {"camera": spaces.Box(0, 255, (40, 40, 3), np.uint8), "gear": spaces.Discrete(3)}
    parts |= {"map": spaces.Box(0, 9, (5, 5, 2), np.uint8), "speed": spaces.Box(-1, 1, (2,))}
    watch = Watch()
    settings = {"critic_only_keys": ["map"], "recurrent": "gru", "num_frames": 1, "frame_stack": 2}
    fit(env=lambda: tasks.Strict(spaces.Dict(parts)), callbacks=[watch], **settings)
    encoder = watch.run.agent.encoder
    assert [image.kind for image in encoder.images.values()] == ["nature", "grid"]
    assert (encoder.actor_size, encoder.critic_size) == (512 + 6 + 4, 512 + 6 + 4 + 128)


def test_the_encoder_setting_decides_what_is_an_image(fit):
    for shape, dtype, encoder in (((7, 7, 3), np.uint8, "mlp"), ((5, 5), np.float32, "grid")):
        run = fit(env=partial(Picture, shape, dtype), encoder=encoder, num_frames=1)
        weights = checkpoint_of(run["dir"])["agent"]
        assert any("convolutions" in name for name in weights) == (encoder == "grid")
    with pytest.raises(UserError, match="36 pixels a side or more, not 7"):
        fit(env=lambda: Picture((7, 7, 3)), encoder="nature")
    with pytest.raises(UserError, match="needs an image"):
        fit(encoder="impala")


def test_atari_is_preprocessed_and_seeded_only_once(fit):
    watch = Watch()
    settings = {"num_envs": 1, "rollout_steps": 8, "num_frames": 16, "max_episode_steps": 6}
    fit(env="ALE/Pong-v5", atari_preprocessing=True, frame_stack=4, callbacks=[watch], **settings)
    assert watch.run.rollouts.observations["image0"].shape == (9, 1, 4, 84, 84)
    assert [(each.length, each.seed is None) for each in watch.episodes] == [(6, False), (6, True)]
    assert 24 <= watch.episodes[0].info["episode_frame_number"] <= 24 + 30


class Predicting(nn.Module):
    """Has a parameter that only its auxiliary loss trains."""

    def __init__(self, observation_space, width=8):
        super().__init__()
        self.layer = nn.Linear(observation_space.shape[0], width)
        self.guess = nn.Parameter(torch.zeros(()))

    def forward(self, observations):
        return self.layer(observations).tanh()

    def auxiliary_loss(self):
        return (self.guess - 0.1) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoder",
    [
        f"{__name__}:Predicting",
        f"{__name__}.Predicting",
        {"_target_": f"{__name__}.Predicting", "width": 3},
        Predicting,
    ],
)
def test_a_users_module_trains_with_its_auxiliary_loss_and_loads_again(fit, encoder, capsys):
    run = fit(
        env=tasks.NameIt, encoder=encoder, **LEARN | {"learning_rate": 5e-3, "num_frames": 2048}
    )
    assert "backend fused" in capsys.readouterr().err
    assert checkpoint_of(run["dir"])["agent"]["encoder.module.guess"] == pytest.approx(
        0.1, abs=0.02
    )
    assert load_policy(run["dir"]).predict([[999], [1001]])[0].tolist() == [0, 1]


def test_a_users_module_gets_a_dict_by_dotted_keys(fit):
    class Mine(nn.Module):
        def forward(self, parts):
            self.shapes = {key: tuple(value.shape[1:]) for key, value in parts.items()}
            return parts["a.1"]

    inner = spaces.Tuple([spaces.Box(0, 1, (2, 3)), spaces.Discrete(4)])
    space, mine = spaces.Dict(a=inner, b=spaces.Box(0, 255, (9, 9, 3), np.uint8)), Mine()
    fit(env=lambda: tasks.Strict(space), encoder=mine, num_frames=1)
    assert mine.shapes == {"a.0": (2, 3), "a.1": (4,), "b": (3, 9, 9)}
