"""The contenders for the off-policy workloads, all with SB3's defaults but for the sizes."""

import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import Workload

Lap = Callable[[int], bool]  # takes the frames so far, and tells whether to stop
_BUFFER, _START, _BUDGET, _EPSILON_FRAMES = 10**6, 100, 10**9, 10_000
_LIKE_SB3: dict[str, dict[str, Any]] = {
    "sac": {"experiment": "sb3_sac"},
    "dqn": {
        "learning_rate": 1e-4,
        "dqn": {
            "double": False,
            "dueling": False,
            "target_interval": 2500,  # 10,000 frames
            "epsilon_frames": _EPSILON_FRAMES,
        },
    },
}


def train_briskrl(workload: Workload, callback: object, **settings: Any) -> None:
    from briskrl import train

    with tempfile.TemporaryDirectory() as folder:
        train(
            env=workload.make,
            algorithm=workload.algorithm,
            num_envs=1,
            minibatch_size=workload.minibatch,
            hidden_size=workload.width,
            layer_norm=False,
            normalize_obs=False,
            replay_buffer={
                "size": _BUFFER,
                "start": _START,
                "updates_per_frame": 1 / workload.steps,
                "n_step": 1,
            },
            **_LIKE_SB3[workload.algorithm],
            **{"rollout_steps": workload.steps} | settings,
            num_workers=0,
            device="cpu",
            num_frames=None,
            eval_interval=None,
            html_report=False,
            callbacks=[callback],
            log_dir=folder,
            wandb={"mode": "offline"},
        )


def train_peer(workload: Workload, name: str, callback: object) -> None:
    import stable_baselines3

    library: Any = stable_baselines3
    if name == "sbx":
        import sbx as library
    options: dict[str, Any] = {"batch_size": workload.minibatch, "train_freq": workload.steps}
    options |= {"buffer_size": _BUFFER, "learning_starts": _START, "seed": 0, "device": "cpu"}
    if workload.algorithm == "dqn":
        options["exploration_fraction"] = _EPSILON_FRAMES / _BUDGET
    kind = getattr(library, workload.algorithm.upper())
    layers = {"net_arch": [workload.width] * 2}
    model = kind("MlpPolicy", workload.make(), policy_kwargs=layers, **options)
    model.learn(_BUDGET, callback=callback)


def train_rltools(workload: Workload, lap: Lap) -> None:
    from rltools import SAC

    module = SAC(
        workload.make,
        enable_evaluation=False,
        interface_name="briskrl_benchmark",
        ACTOR_BATCH_SIZE=workload.minibatch,
        CRITIC_BATCH_SIZE=workload.minibatch,
        ACTOR_HIDDEN_DIM=workload.width,
        CRITIC_HIDDEN_DIM=workload.width,
        OPTIMIZER_ALPHA=3e-4,
        STEP_LIMIT=_BUFFER,
    )
    state, frames = module.State(0), 0
    while not lap(frames):
        for _ in range(100):
            state.step()
        frames += 100


def multiply_adds(workload: Workload, inputs: int, actions: int) -> int:
    """Return SAC's for one frame: to act, and for a gradient step."""
    width = workload.width
    actor = inputs * width + width * width + width * 2 * actions
    critic = (inputs + actions) * width + width * width + width
    # The actor: for the target, forwards, and twice backwards. Each critic: its target, forwards
    # and twice backwards; then for the actor's loss, forwards and once backwards.
    return actor + workload.minibatch * (4 * actor + 2 * 6 * critic)
