"""The C that export writes is compiled, and called through ctypes."""

import ctypes
import json
import re
import shutil
import subprocess

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

from benchmarks.embedded import CPolicy, play
from briskrl import UserError, load_policy, train
from briskrl.export import c_files
from tests import tasks
from tests.helpers import QUICK
from tests.sets.tasks import Largest, Queue, SecondLargest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="no compiler")]
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SETS = {"env": Queue, "entity_size": 8, "graph_layers": 1}
ODD_KEY = 'é "a" */ ??/\n#error'
ODD = spaces.Dict(
    {
        ODD_KEY: spaces.Box(-1, 1, (2,)),
        "a-b": spaces.Discrete(9000, start=-2),
        "a_b": spaces.MultiBinary(3),
        "camera": spaces.Box(0, 255, (7, 7, 3), np.uint8),
        "order": spaces.Text(5),
    }
)
NESTED = spaces.Tuple([spaces.Box(1, 3, (2,)), spaces.MultiDiscrete([3, 4], start=[5, -1])])


@pytest.fixture
def export(tmp_path):
    def export(export_format="c", **settings):
        quick = {key: x for key, x in QUICK.items() if key != "ppo_epoch"}
        train(**quick | {"num_frames": 256, "hidden_size": 8} | settings, log_dir=tmp_path / "a")
        train(mode="export", export_format=export_format, load_path=tmp_path / "a")
        return tmp_path / "a"

    return export


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Pendulum-v1", "recurrent": "lstm", "observe_previous_action": True},
        {"env": "Pendulum-v1", "algorithm": "sac", "rollout_steps": 1, "normalize_obs": True},
        {"env": "CartPole-v1", "algorithm": "r2d1"},
        {"env": tasks.Masked, "env_kwargs": {"by": "key", "choices": 30}, "recurrent": "gru"},
        SETS | {"choose_from": "jobs"},
    ],
    ids=["memory", "sac", "r2d1", "masks", "sets"],
)
def test_a_closed_loop_from_c_equals_mode_eval(export, settings):
    folder, seeds = export(**settings), [1, 2, 3]
    played = train(mode="eval", load_path=folder, eval_seeds=seeds, use_wandb=False)
    make = settings["env"]
    env = gymnasium.make(make) if isinstance(make, str) else make(**settings.get("env_kwargs", {}))
    returns = [play(CPolicy(folder, STRICT), env, seed) for seed in seeds]
    assert np.mean(returns) == pytest.approx(played["eval/return"], rel=1e-4)


def test_any_keys_give_clean_c_with_two_names_and_no_heap(export):
    folder = export(env=lambda: tasks.Strict(ODD, NESTED), hidden_size=[300])
    subprocess.run(["cc", *STRICT, "-c", "policy.c", "policy_test.c"], cwd=folder, check=True)
    symbols = subprocess.check_output(["nm", "-g", "policy.o"], cwd=folder, text=True)
    assert set(re.findall(r" [A-TV-Z] (\w+)", symbols)) == {"policy_act", "policy_reset"}
    assert not re.search("alloc|open|printf", symbols)
    header = (folder / "policy.h").read_text()
    assert "POLICY_ACTION_0_HIGH {3.0f, 3.0f}" in header and "ACTION_1_LOW {5, -1}" in header
    assert f'POLICY_RUN "{(folder / ".briskrl").read_text()}"' in header
    if cross := shutil.which("arm-none-eabi-gcc"):
        target = ["-mcpu=cortex-m4", "-mthumb", "-c", "policy.c"]
        subprocess.run([cross, *STRICT, *target], cwd=folder, check=True)


def test_what_is_not_finite_gives_a_status_a_neutral_action_and_the_same_state(export):
    actions = spaces.Box(1, 3, (2,))
    folder = export(env=lambda: tasks.Strict(spaces.Box(-1, 1, (3,)), actions), recurrent=True)
    policy = CPolicy(folder)
    policy.act([0.1, 0.2, 0.3])
    state = bytes(policy.state)
    for value in (np.nan, np.inf, -np.inf):
        assert policy.act([0.1, value, 0.3]) == 1 and bytes(policy.state) == state
        assert policy.output["action"].tolist() == [2, 2]
    assert policy.act([0.1, 3e38, 0.3]) in (0, 1) and policy.output["action"] in actions
    fast = subprocess.run(["cc", "-ffast-math", "-c", "policy.c"], cwd=folder, capture_output=True)
    assert fast.returncode and b"would not be noticed" in fast.stderr


def test_max_entities_gives_the_room_and_a_failing_test_writes_nothing(export, monkeypatch):
    folder = export(env=Largest, choose_from="observation", entity_size=8)
    settings = {"mode": "export", "export_format": "c", "load_path": folder}
    train(**settings, max_entities=40)
    observation = tuple(np.linspace(0, 1, 33, dtype="f4")[:, None])
    policy = CPolicy(folder)
    assert policy.act(observation) == 0 and ctypes.sizeof(policy.state) == 1
    assert policy.output["action"] == load_policy(folder).predict(observation)[0]

    translate, before = c_files._translate, (folder / "policy.c").read_bytes()
    monkeypatch.setattr(c_files, "_translate", lambda x: translate(x).replace(" -0x1.", " 0x1."))
    with pytest.raises(UserError, match="The C fails its test"):
        train(**settings)
    assert (folder / "policy.c").read_bytes() == before


def test_a_file_of_the_users_is_kept(fit):
    path = fit()["dir"] / "policy.h"
    path.write_text("mine")
    with pytest.raises(UserError, match="is not an export"):
        train(mode="export", export_format="c", load_path=path.parent)
    assert path.read_text() == "mine" and not path.with_suffix(".c").exists()


def test_onnx_takes_sets_of_any_size_flags_faults_and_describes_itself(export):
    folder = export("onnx", env=SecondLargest, choose_from="observation", entity_size=8)
    session, policy = onnxruntime.InferenceSession(folder / "policy.onnx"), load_policy(folder)
    values = np.random.default_rng(0).normal(size=(5, 50, 1)).astype("f4")
    present, legal = np.arange(50) < np.array([[40], [40], [40], [40], [0]]), np.ones((5, 50), bool)
    values[1, 45], values[2, 5], legal[3], legal[:, 0] = np.nan, np.nan, False, False
    inputs = {"observation": values, "mask": present, "action_mask": legal}
    actions, valid = session.run(["action", "valid"], inputs)
    assert valid.tolist() == [True, True, False, False, True] and actions[[2, 4]].tolist() == [1, 0]
    for row in (0, 1):
        assert actions[row] == policy.predict(values[row, :40], action_masks=legal[row, :40])[0]
    facts = {x.key: json.loads(x.value) for x in onnx.load(folder / "policy.onnx").metadata_props}
    assert facts["run"] == (folder / ".briskrl").read_text() and facts["frames"] == 256
    assert facts["observation_space"]["space"]["high"] == 10 and facts["action_space"]["n"] == 6


def test_onnx_flags_a_link_to_no_node_and_a_choice_outside_its_space(export):
    session = onnxruntime.InferenceSession(export("onnx", **SETS) / "policy.onnx")
    sizes = {"batch": 4, "set_0": 1, "set_1": 3, "set_2": 2}
    types = {"tensor(float)": "f4", "tensor(int64)": "i8", "tensor(bool)": "?"}
    inputs = {
        each.name: np.ones([sizes.get(size, size) for size in each.shape], types[each.type])
        for each in session.get_inputs()
    }
    inputs["observation.net.edge_links"][1, 0, 1] = 3
    inputs["mask.net.nodes"][2, 1] = False
    inputs["observation.jobs.kind"][3] = 4
    assert session.run(["valid"], inputs)[0].tolist() == [True, False, False, False]
