"""Every setting: its type, default and meaning, and the checks that need no part to be built."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from briskrl.curricula.tasks import Task, check_task, key_of
from briskrl.devices import check_device
from briskrl.envs.given import GivenEnv
from briskrl.errors import UserError
from briskrl.extras import require
from briskrl.networks.encoders import check_encoder
from briskrl.networks.layers import widths
from briskrl.optimizers import check_optimizer
from briskrl.releases import LATER_SECTIONS
from briskrl.settings.algorithm_keys import (
    ON_POLICY,
    REWARD_MODELS,
    check_cloning,
    check_off_policy,
)
from briskrl.settings.layers import nest
from briskrl.settings.options import option, options_of
from briskrl.settings.schema_node import store_schema
from briskrl.settings.yaml_files import plain, refuse_placeholders
from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import is_text, leaves

MOST_LAYERS = 1024
Auto = Literal["auto"]
Factory = str | Callable[..., object]
Schedule = Literal["constant", "linear", "cosine"] | list[list[float]] | Callable[[float], float]


# fmt: off
@dataclass
class Schedules:
    learning_rate: Schedule | Literal["adaptive"] = option("constant", "A factor on learning_rate: constant; linear or cosine, from 1 to 0 over num_frames; a list of [frames, factor], joined by straight lines; in Python, a function of the share of num_frames that is left; or adaptive, to follow kl_target.")
    entropy_coef: Schedule = option("constant", "A factor on entropy_coef, in the same forms but adaptive.")
    clip_param: Schedule = option("constant", "A factor on clip_param, in the same forms but adaptive.")
    actor_ramp: bool = option(False, "Start the actor's rate at a hundredth of its setting, and let it rise to that only while the KL divergence stays near kl_target. It protects a loaded policy that is nearly deterministic.")
    kl_target: float = option(0.01, "adaptive and actor_ramp: the rate falls by 1.5 after an update whose KL divergence is over twice this, and rises by 1.5 after one under half.", above=0)


@dataclass
class Curriculum:
    kind: Literal["none", "staged", "adaptive"] = option("none", "Set by the group: curriculum=none, staged or adaptive.")
    tasks: list[object] = option([], "Tasks, easiest first. Each has any of env, env_kwargs, options (for reset) and setting (for the environment's set_curriculum).")
    window: int = option(100, "Fresh episodes over which a task's success rate is taken.", least=1)
    threshold: float = option(0.8, "staged: the success rate at which to move on.", least=0, most=1)
    rehearsal: float = option(0.1, "staged: the share of episodes from earlier stages.", least=0, most=0.99)
    floor: float = option(0.1, "adaptive: the share of episodes that is spread evenly over all tasks.", least=0, most=1)


@dataclass
class FailureBuffer:
    size: int | None = option(None, "How many episodes to keep for playing again. If null or 0, none.", least=0)
    priority: Literal["failure", "plr"] = option("failure", "failure keeps failed episodes until they are solved. plr is Prioritized Level Replay.")
    target: float = option(0.75, "failure: the overall success rate that replays hold training near.", least=0, most=1)
    share: float = option(0.5, "plr: the share of episodes that are replays.", least=0, most=0.99)
    temperature: float = option(0.1, "plr: the lower, the more the highest ranks are preferred.", above=0)
    staleness: float = option(0.3, "plr: the weight of the time since an episode was last played.", least=0, most=1)
    load_path: Path | None = option(None, "A failure_buffer.jsonl, or a run folder with one, to start with.", free=True)


@dataclass
class ReplayBuffer:
    size: int = option(1_000_000, "The frames that it holds, of all environments. An episode's last observation takes a place too.", least=1)
    start: int = option(1000, "The frames before learning starts. They are played at random.", least=0)
    updates_per_frame: float = option(1.0, "Gradient steps for each frame. Those that are due are taken after each rollout.", above=0, most=100_000)
    n_step: int = option(1, "How many rewards a target adds up before it bootstraps.", least=1, most=1000)
    priority: float = option(0.0, "Draw steps in proportion to their last error, to this power. If 0, uniformly.", least=0, most=4)
    importance: float = option(0.6, "With a priority, the exponent of the importance weights: 1 undoes its whole bias.", least=0, most=1)
    hindsight: bool | int = option(0, "For a goal environment, how many drawn steps get a goal that their episode went on to achieve, for each that keeps its own. true is 4.", least=0)


@dataclass
class DQN:
    double: bool = option(True, "Choose the next action by the network, and value it by the target network.")
    dueling: bool = option(False, "Learn Q as a state's value plus each action's advantage.")
    atoms: int | None = option(None, "Learn the return's distribution over so many values, as C51 does with 51. If null, its mean.", least=2, most=1001)
    value_range: list[float] | None = option(None, "With atoms, the lowest and the highest discounted return.")
    target_interval: int = option(100, "Gradient steps between updates of the target network.", least=1)
    tau: float = option(1.0, "The share of the way that the target network then moves.", above=0, most=1)
    epsilon_start: float = option(1.0, "The probability of a random action at frame 0.", least=0, most=1)
    epsilon_end: float = option(0.05, "That probability from epsilon_frames on.", least=0, most=1)
    epsilon_frames: int = option(10_000, "The frames over which epsilon falls, along a straight line.", least=1)


@dataclass
class R2D1:
    burn_in: int = option(8, "The steps before a sequence that only bring its stored recurrent state up to date.", least=0, most=10_000)
    sequence_length: int = option(32, "The steps of a sequence that are learnt from. minibatch_size counts sequences.", least=1, most=10_000)
    value_rescaling: bool = option(True, "Learn about the square root of each value, so that rewards need no clipping.")


@dataclass
class SAC:
    tau: float = option(0.005, "The share of the way that the target critics move at each gradient step.", above=0, most=1)
    temperature: float = option(1.0, "The weight of the entropy at the start.", above=0)
    learn_temperature: bool = option(True, "Move the temperature so that the entropy follows target_entropy.")
    target_entropy: float | None = option(None, "Of actions in [-1, 1]. If null, minus their number.")
    critics: int = option(2, "How many Q-functions there are. The smallest value counts.", least=1, most=64)
    critic_layer_norm: bool = option(False, "As layer_norm, for the critics alone.")


@dataclass
class TD3:
    tau: float = option(0.005, "The share of the way that the target networks move at each step of the actor.", above=0, most=1)
    policy_delay: int = option(2, "Gradient steps of the critics for each of the actor.", least=1)
    action_noise: float = option(0.1, "The deviation of the exploring noise, for actions in [-1, 1].", least=0)
    target_noise: float = option(0.2, "The deviation of the noise on the target's action.", least=0)
    target_noise_clip: float = option(0.5, "The limit on that noise.", least=0)
    critics: int = option(2, "How many Q-functions there are. The smallest value counts.", least=1, most=64)
    critic_layer_norm: bool = option(False, "As layer_norm, for the critics alone.")


@dataclass
class MultiAgent:
    policies: Literal["auto", "separate"] | dict[str, object] = option("auto", "Who shares a policy: auto, all agents with equal spaces; separate, nobody; or each policy's name with its agents, where * stands for any text.")
    central_critic: bool = option(False, "Let the critic see the game's state() too, as in MAPPO.")


@dataclass
class SelfPlay:
    pool_size: int = option(0, "How many past snapshots of the policy are kept as opponents. If 0, none.", least=0, most=1000)
    interval: int = option(20_000, "Frames between snapshots. The first is the untrained policy.", least=1)
    sampling: Literal["uniform", "prioritized"] = option("uniform", "Draw each game's opponent uniformly, or by how often it has lately beaten the policy.")
    opponent: Factory | Path | None = option(None, "A fixed opponent to train against, beside any pool: random, a saved run, or a function as module:name.")
    share: float | None = option(None, "The share of games against an opponent. In the others the policy plays every seat. If null, half with a pool, and else all.", above=0, most=1)
    eval_opponents: list[object] | Auto = option("auto", "Whom evaluation plays from each side, each given as opponent is. With none it is self-play. auto takes opponent, or random if the agents are opposed.", free=True)
    kl_coef: float = option(0.0, "The weight of the KL divergence from a reference policy. Games of hidden information need it to converge.", least=0)
    kl_interval: int = option(100_000, "The reference's weights are a moving average of the policy's, over about so many frames.", least=1)


@dataclass
class Search:
    simulations: int = option(50, "Simulations for each move.", least=1, most=1_000_000)
    exploration: float = option(1.5, "PUCT's weight of the prior, against values between -1 and 1.", above=0)
    noise_share: float = option(0.25, "The share of the root's prior that is Dirichlet noise, in training.", least=0, most=1)
    noise_alpha: float = option(1.0, "That noise's parameter. About 10 over the number of legal moves is usual.", above=0)
    temperature: float = option(1.0, "Moves are drawn in proportion to their visits, to the power of 1 over this.", least=0)
    temperature_moves: int = option(30, "The moves of a game that are drawn so. Later ones are the most visited.", least=0)
    bootstrap: float = option(0.0, "The share of the value's target that is the search's own value, and not the game's outcome.", least=0, most=1)
    resign: bool = option(True, "Give up hopeless games. A tenth are played out, and set the threshold so that under 5% of resignations are wrong.")


@dataclass
class Dataset:
    path: str | Path | None = option(None, "Demonstrations to learn from, or where mode=record writes: a Minari id or folder, or an .npz file.")
    replay: bool | Auto = option("auto", "Start the replay buffer with the dataset's episodes. auto does so unless a reward model reads them.")


@dataclass
class BC:
    held_out: float = option(0.1, "The share of the episodes that is not learnt from, and gives loss/held_out. It stops at about 5,000 steps.", least=0, most=0.9)


@dataclass
class GAIL:
    inputs: Literal["action", "pairs", "final"] = option("action", "What the discriminator sees: an observation and its action; pairs of an observation and the next; or each episode's final observation, which is paid at the end.")
    keys: list[str] = option([], "The keys of a Dict observation that it sees, any condition among them. If empty, all.")
    hidden_size: list[int] = option([64, 64], "The widths of its hidden layers.", least=1, most=65_536)
    learning_rate: float = option(3e-4, "Its step size, with Adam.", least=0)
    minibatch_size: int = option(128, "The dataset's samples in a gradient step, beside as many of the policy's.", least=1, most=1_000_000)
    updates_per_frame: float | None = option(None, "Its gradient steps for each frame. If null, 1/128, or with an off-policy algorithm 1/8.", above=0, most=1000)
    buffer_size: int | None = option(None, "How many of the policy's latest samples it learns from. If null, 20,000, or as many as fit in 32 MB.", least=1, most=100_000_000)
    gradient_penalty: float = option(1.0, "The weight of its squared slope between the two kinds of samples.", least=0)
    spectral_norm: bool = option(False, "Hold each of its layers to a largest singular value of 1.")
    absorbing: bool = option(True, "Reward a termination by how the dataset's episodes end. If false, longer episodes always earn more.")


@dataclass
class RND:
    keys: list[str] = option([], "The keys of a Dict observation whose novelty counts. If empty, all.")
    hidden_size: list[int] = option([64, 64], "The widths of both networks' hidden layers.", least=1, most=65_536)
    features: int = option(32, "How many outputs the predictor must match.", least=1, most=65_536)
    learning_rate: float = option(3e-4, "The predictor's step size, with Adam.", least=0)
    minibatch_size: int = option(128, "Observations in a gradient step.", least=1, most=1_000_000)
    updates_per_frame: float = option(0.01, "The predictor's gradient steps for each frame.", above=0, most=1000)
    scale: float = option(0.01, "The usual size of the bonus. It suits a task that pays about 1 for a success.", above=0)


@dataclass
class Actors:
    inference: Literal["auto", "workers", "central"] = option("auto", "async: act in the workers, or in the learner's process in dynamic batches. auto takes the workers for a small actor that is wholly on the tape.", free=True)
    min_batch: int = option(1, "central: the environments to wait for before acting.", least=1, free=True)
    max_batch: int = option(1024, "central: the most environments in one batch. A worker's are never split.", least=1, free=True)
    timeout: float = option(0.002, "central: the seconds to wait for min_batch.", least=0, free=True)
    queue: int = option(2, "async: the unrolls that a worker may have waiting before it pauses.", least=1, free=True)
    max_lag: int = option(20, "async: drop an unroll that began more than this many updates ago.", least=0, free=True)


@dataclass
class Wandb:
    project: str | None = option(None, "The wandb project. If null, WANDB_PROJECT or briskrl.", free=True)
    entity: str | None = option(None, "The wandb team or user.", free=True)
    tags: list[str] = option([], "Tags for the wandb run.", free=True)
    mode: Literal["auto", "online", "offline", "disabled"] = option("auto", "auto follows WANDB_MODE, and is otherwise online when you are logged in and offline when not.", free=True)
    save_best: bool = option(False, "At the end, upload best.pt and config.yaml as an artifact.", free=True)


@dataclass
class Config:
    # What to do
    mode: Literal["train", "check", "eval", "record", "export"] = option("train", "train; check to examine the environment; eval to play the policy at load_path; record to write its episodes as a dataset; export to write it as policy.onnx.", free=True)
    config_file: Path | None = option(None, "A YAML file of settings, over the defaults and under the command line.", free=True)
    algorithm: Literal["ppo", "a2c", "impala", "dqn", "r2d1", "sac", "td3", "ddpg", "alphazero", "bc"] = option("ppo", "ppo, a2c or impala; off-policy, dqn, r2d1, sac, td3 or ddpg; for board games, alphazero; or bc, to clone a dataset. Each is also a preset of the keys below, in conf/algorithm.")
    seed: int = option(0, "The seed from which every other is derived.", least=0)
    num_frames: int | None = option(100_000, "The budget in environment steps, rounded up to whole updates. If null, until stopped.", least=1, free=True)

    # The environment
    env: Factory = option("CartPole-v1", "A registered id, module:Id-v0 or module:callable; or a game, as pettingzoo:id or openspiel:name. A callable that names rank, seed, evaluating or num_envs is given them. In Python, also an environment or a VecEnv itself.")
    env_kwargs: dict[str, object] = option({}, "The environment's arguments. A mapping with a _target_ is built into an object.")
    eval_env_kwargs: dict[str, object] = option({}, "The arguments that differ in evaluation.", free=True)
    wrappers: list[object] = option([], "Wrappers, innermost first: import paths, or mappings with a _target_ and arguments.")
    max_episode_steps: int | None = option(None, "Truncate episodes at this length, in place of any registered limit.", least=1)
    frame_stack: int = option(1, "How many of the latest observations the agent sees.", least=1, most=10_000)
    atari_preprocessing: bool = option(False, "Up to 30 no-ops at the start, a frame skip of 4, and 84x84 grey frames.")
    atari_protocol: bool = option(False, "Learn from the sign of each reward, end an episode at each lost life, and press FIRE at its start. Whole games' scores are reported.")
    use_action_masks: bool = option(True, "Obey masks from info['action_mask'], an action_mask observation key or an action_masks() method.")
    critic_only_keys: list[str] = option([], "Keys of a Dict observation that the critic sees and the actor does not.")
    critic_groups: list[str] = option(["critic", "privileged_state"], "The same for a simulator's observation groups, if it has any of these and critic_only_keys is empty.")
    text_length: int = option(32, "How many words and punctuation marks of a text observation the agent sees. If 0, text is left out.", least=0, most=65_536)
    observe_previous_action: bool = option(False, "Give the agent its last action as a further input.")
    seed_episodes: bool | Auto = option("auto", "Seed every episode, which an exact resume needs, or only the first. auto seeds them all unless that is costly or impossible.")
    fresh_instances: bool = option(False, "Build a new environment for each episode, if a used one does not repeat itself.")
    stagger_steps: int = option(0, "Cut the first episodes at even intervals over this many steps, so that episodes of that length do not all end together.", least=0)
    success_return: float | None = option(None, "The return from which an episode is a success. If null, info['success'] or info['is_success'] says.")
    success_rule: Literal["last", "any"] = option("last", "Whether an info's success counts by its last value in the episode, or if it was true at any step.")
    curriculum: Curriculum = field(default_factory=Curriculum)
    failure_buffer: FailureBuffer = field(default_factory=FailureBuffer)

    # Who steps it
    num_envs: int = option(8, "Environments that are stepped together.", least=1, most=262_144)
    num_workers: int | Auto = option("auto", "Processes that step the environments; 0 for none. auto uses them where they pay, and steps a share in this process too.", least=0, most=1024, free=True)
    vec_env: Literal["builtin", "dummy", "subproc"] = option("builtin", "Step the environments with briskrl's own pool, or with SB3's DummyVecEnv or SubprocVecEnv.")
    pin_workers: bool = option(False, "Pin each worker to a core of its own.", free=True)
    env_timeout: float | None = option(None, "Seconds after which a worker that has not answered counts as hung. Needs workers.", above=0, free=True)
    worker_restarts: int = option(0, "How many times in all a worker that fails in a step is replaced. Its episodes in progress are kept out of the loss.", least=0, free=True)

    # The network
    encoder: dict[str, Any] | Factory = option("auto", "auto, mlp, nature, impala, grid, or the import path of your own nn.Module. auto uses nature or grid for images, by their size.")
    hidden_size: int | list[int] = option(64, "The width of the hidden layers, or a list of widths.", least=1)
    num_layers: int = option(2, "The number of hidden layers, where a size is one number.", least=0, most=MOST_LAYERS)
    critic_hidden_size: int | list[int] | None = option(None, "The critic's hidden_size, if it differs from the actor's.", least=1)
    shared_layers: int = option(0, "How many of the first hidden layers the actor and the critic share.", least=0)
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = option("tanh", "tanh, relu, elu, gelu or silu.")
    layer_norm: bool = option(False, "A LayerNorm before each hidden layer's activation.")
    orthogonal_init: bool = option(True, "Start with orthogonal weights and a small last layer for the actor. If false, with PyTorch's own.")
    recurrent: bool | Literal["gru", "lstm"] = option(False, "false, gru (or true) or lstm: a core before the actor's layers and one before the critic's.")
    recurrent_size: int = option(64, "The width of each recurrent core.", least=1)
    normalize_obs: bool = option(True, "Centre and scale Box observations, other than images, by running statistics.")
    normalize_reward: bool = option(True, "Scale rewards by the deviation of the discounted return. Reported returns stay the environment's own.")
    obs_clip: float | None = option(None, "The limit on normalised observations. If null, those beyond 10 grow only as their logarithm.", above=0)
    reward_clip: float | None = option(None, "The limit on scaled rewards. If null, none.", above=0)
    normalize_epsilon: float = option(0.0, "Added to the variances by which both normalisers divide. Values below its root are then not seen.", least=0)

    # Continuous actions
    action_distribution: Literal["gaussian", "squashed", "beta"] = option("gaussian", "gaussian, clipped to the bounds; squashed, the tanh of a Gaussian; or beta. The last two are scaled to the bounds.")
    scale_actions: bool | Auto = option("auto", "Map a Gaussian's [-1, 1] to the bounds, so that their units do not matter. auto does so if any two are under 0.5 or over 8 apart.")
    log_std_init: float = option(0.0, "The logarithm of a Gaussian's standard deviation at the start, before that mapping.")
    state_dependent_std: bool = option(False, "Let the actor compute the deviation for each observation.")
    exploration: Literal["white", "gsde", "colored"] = option("white", "The Gaussian's noise in training: white, new at each step; gsde, a random function of the state; or colored, correlated in time.")
    gsde_interval: int | None = option(None, "gsde: the steps after which the function is drawn anew. It also is for each rollout.", least=1)
    noise_beta: float = option(0.5, "colored: the noise's power falls as frequency to the minus this. 1 is pink noise.", above=0, most=4)

    # PPO
    rollout_steps: int = option(128, "Steps of each environment per update.", least=1)
    ppo_epoch: int = option(10, "Epochs: how many times an update goes over the rollout.", least=1, most=100_000)
    minibatch_size: int | None = option(None, "Steps per minibatch. With neither this nor num_minibatches, 64.", least=1)
    num_minibatches: int | None = option(None, "Minibatches per epoch, in place of minibatch_size.", least=1)
    learning_rate: float = option(3e-4, "The optimiser's step size. In Python, also a function of the share of num_frames that is left.", least=0)
    critic_learning_rate: float | None = option(None, "The step size of the critic's own layers, if it differs.", least=0)
    critic_warmup_frames: int = option(0, "The first frames, in which only the critic's own layers learn.", least=0)
    clip_param: float | None = option(0.2, "How far the probability ratio may move from 1. If null, without limit.", above=0)
    clip_value: bool | float | None = option(False, "Clip the value loss too: true for clip_param, or a range of its own.", above=0)
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.")
    value_loss_coef: float = option(0.5, "The weight of the value's mean squared error.", least=0)
    normalize_advantage: bool = option(True, "Centre and scale the advantages of each minibatch.")
    advantage_epsilon: float | Auto = option("auto", "Added to the standard deviation that advantages are divided by, so that the critic's noise is not magnified once a task is solved. auto is 0.1 with normalize_reward, and otherwise SB3's 1e-8.", above=0)
    max_grad_norm: float | None = option(0.5, "Scale the gradient down to this norm. If null, never.", above=0)
    gamma: float = option(0.99, "The discount.", least=0, most=1)
    gae_lambda: float = option(0.95, "GAE's trade between bias (0) and variance (1).", least=0, most=1)
    target_kl: float | None = option(None, "End an update once a minibatch's KL divergence is above 1.5 times this.", above=0)
    vtrace_rho: float = option(1.0, "With sampler=async, the limit on V-trace's importance weights.", above=0)
    vtrace_c: float = option(1.0, "With sampler=async, the limit on V-trace's trace coefficients.", above=0)
    optimizer: Factory = option("adam", "The name of a class in torch.optim, in any case, or an import path.")
    optimizer_kwargs: dict[str, object] = option({}, "The optimiser's further arguments. For adam, adamw and rmsprop, eps is 1e-5 unless given.")
    schedule: Schedules = field(default_factory=Schedules)

    # Off-policy algorithms
    replay_buffer: ReplayBuffer = field(default_factory=ReplayBuffer)
    dqn: DQN = field(default_factory=DQN)
    r2d1: R2D1 = field(default_factory=R2D1)
    sac: SAC = field(default_factory=SAC)
    td3: TD3 = field(default_factory=TD3)

    # Games of several agents
    multi_agent: MultiAgent = field(default_factory=MultiAgent)
    self_play: SelfPlay = field(default_factory=SelfPlay)
    search: Search = field(default_factory=Search)

    # Demonstrations and learned rewards
    dataset: Dataset = field(default_factory=Dataset)
    bc: BC = field(default_factory=BC)
    reward_model: dict[str, Any] | Factory | None = option(None, "gail, to imitate the dataset; rnd, a bonus for novelty; or the import path of your own RewardModel, or a mapping with a _target_.")
    reward_model_weight: float = option(1.0, "The weight of its reward in what the learner reads.")
    env_reward_weight: float | None = option(None, "The weight of the environment's reward beside it. If null, 0 with gail, and else 1.")
    gail: GAIL = field(default_factory=GAIL)
    rnd: RND = field(default_factory=RND)

    # Where it computes
    backend: Literal["auto", "fused", "torch"] = option("auto", "fused records each step and plays it as a tape; torch never does; auto is fused wherever it can be. The start-up line says which, and why.", free=True)
    sampler: Literal["lockstep", "alternating", "async"] = option("lockstep", "lockstep; alternating, where workers step half of the environments while the policy acts for the other half; or async, where each worker steps at its own pace, also during updates.", free=True)
    actors: Actors = field(default_factory=Actors)
    device: str = option("auto", "cpu, cuda, cuda:1 or mps. auto takes a simulator's own device; and else CUDA, where there is one and the network is large enough to gain.", free=True)
    num_threads: int | Auto = option("auto", "Threads for the learner. auto is as many usable cores as pay; in PyTorch, all for large networks and one for small ones.", least=1, most=1024, free=True)
    cuda_deterministic: bool = option(False, "Use only deterministic algorithms, so that runs on CUDA repeat bit for bit.", free=True)
    bf16: bool = option(False, "Run the networks' forward passes in bfloat16.", free=True)
    compile: bool = option(False, "Pass the loss through torch.compile.", free=True)
    cuda_graphs: bool = option(False, "On CUDA, replay acting and each gradient step as CUDA graphs.", free=True)

    # Evaluation
    eval_interval: int | None = option(50_000, "Frames between evaluation passes, beside one at the start and one at the end. If null, none at all.", least=1, free=True)
    eval_episodes: int = option(10, "Episodes in a pass.", least=1, most=1_000_000, free=True)
    eval_num_envs: int | Auto = option("auto", "Copies of the environment for evaluation; 0 to play on training's own. auto takes up to num_envs if a seed decides an episode, and else one.", least=0, most=262_144, free=True)
    eval_seeds: list[int] | None = option(None, "The seeds of a pass's episodes, in place of eval_episodes derived ones.", least=0, free=True)
    eval_steps: int = option(27_000, "Stop an evaluation episode at this length, and count it as unfinished.", least=1, free=True)
    eval_deterministic: bool = option(True, "Take the likeliest action in evaluation.", free=True)
    eval_suites: dict[str, object] = option({}, "Named tasks that each pass also plays, and logs as eval/<name>/...", free=True)
    best_metric: str = option("eval/return", "The metric that best.pt, stop_at and a sweeper follow. Higher is better; with a minus before it, lower.", free=True)
    stop_at: float | None = option(None, "Finish when best_metric reaches this value.", free=True)
    render: bool = option(False, "Show training episodes, or with mode=eval the evaluation's: in a window, or without a display as videos.", free=True)
    render_eval: bool = option(False, "Show episodes of each evaluation pass, in the same way.", free=True)
    render_episodes: int = option(1, "How many episodes of a pass, and of each suite, are shown.", least=1, free=True)
    render_interval: int = option(100_000, "Frames between videos of training.", least=1, free=True)

    # The run's folder and its reports
    log_dir: Path | None = option(None, "The run's folder. If it holds a checkpoint, that run continues. If null, a new folder under outputs/.", free=True)
    load_path: Path | None = option(None, "A run folder or checkpoint whose agent to start from, with its environment and network settings; or the zip of an SB3 PPO, DQN, SAC, TD3 or DDPG model.", free=True)
    vec_normalize_path: Path | None = option(None, "The VecNormalize file that belongs to the SB3 zip at load_path.", free=True)
    load_partial: bool = option(False, "Take the weights at load_path that fit, though the spaces or the network differ, and list the rest.", free=True)
    reset_std: bool = option(False, "After loading load_path, set the deviation back to log_std_init.", free=True)
    freeze_normalizer: bool = option(False, "Keep the observations' statistics as they were loaded, or as they are after the warm-up.")
    resume_ignore: list[str] = option([], "Keys that may differ when a run continues, such as env_kwargs.scratch_dir; code, for another Trainer or network; and replay_buffer, which also lets a damaged one start empty.", free=True)
    log_interval: int = option(10_000, "Frames between reports.", least=1, free=True)
    save_interval: int | None = option(500_000, "Frames between checkpoints, beside one at the end.", least=1, free=True)
    save_minutes: float | None = option(3.0, "The longest time between checkpoints.", above=0, free=True)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints are kept.", least=2, free=True)
    callbacks: list[object] = option([], "Callback objects, or mappings with a _target_.", free=True)
    html_report: bool = option(True, "End with report.html: the curves, the settings and any warnings.", free=True)
    tensorboard: bool = option(False, "Report to TensorBoard too, in the run's folder.", free=True)
    use_wandb: bool = option(True, "Report to wandb too.", free=True)
    name: str | None = option(None, "The run's name in wandb. If null, its folder's, or in a sweep its overrides.", free=True)
    group: str | None = option(None, "The run's group in wandb. If null, its sweep's folder.", free=True)
    wandb: Wandb = field(default_factory=Wandb)
# fmt: on


OPTIONS = {each.name.replace(".", "_"): each for each in options_of(Config)}
DEFAULTS = {key: each.default for key, each in OPTIONS.items()}
SECTIONS = {each.name.partition(".")[0] for each in OPTIONS.values() if "." in each.name}
DEFAULT_MINIBATCH_SIZE = 64

# Untyped, because Hydra would refuse 1e6 for an int and turn false into "False". `validate` checks.
store_schema(asdict(Config()))


def flatten(settings: Mapping[str, Any], own: Collection[str] = ()) -> dict[str, Any]:
    """Turn `schedule.learning_rate` into `schedule_learning_rate`. Other mappings stay whole.

    Args:
        own: the options that a trainer has added.
    """
    sections = SECTIONS - LATER_SECTIONS.intersection(own)
    # A section whose lines are all comments reads as null.
    filled = {k: v for k, v in settings.items() if k not in sections or v is not None}
    flat = {}
    for key, value in nest(filled).items():
        if key not in sections:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= {f"{key}_{inner}": item for inner, item in value.items()}
        else:
            inner = [each.name for each in OPTIONS.values() if each.name.startswith(f"{key}.")]
            raise UserError(f"{key}={value} is a section, not a key. Its keys: {', '.join(inner)}.")
    return flat


def validate(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the defaults, and refuse settings that cannot go together."""
    config = flatten(asdict(Config())) | dict(flat)
    for key, value in config.items():
        refuse_placeholders(key, value)
    config |= {key: each.check(config[key]) for key, each in OPTIONS.items()}
    if config["curriculum_tasks"] and "curriculum_kind" not in flat:
        raise UserError("curriculum.tasks is given, so add curriculum=staged or adaptive.")
    if config["recurrent"] is True:
        config["recurrent"] = "gru"
    if config["mode"] in ("eval", "record", "export") and not config["load_path"]:
        raise UserError(f"mode={config['mode']} needs load_path: a run's folder or a checkpoint.")
    for key in ("load_partial", "reset_std"):
        if config[key] and not config["load_path"]:
            raise UserError(f"{key}=true needs load_path.")
    if str(config["reward_model"]).lower() in REWARD_MODELS:
        config["reward_model"] = config["reward_model"].lower()
    if config["tensorboard"]:
        require("tensorboard", "tensorboard", "tensorboard=true")
    _check_sharing(config)
    if config["algorithm"] == "bc":
        check_cloning(config)
    elif config["algorithm"] not in ON_POLICY:
        check_off_policy(config)
    if config["success_rule"] == "any" and config["success_return"] is not None:
        raise UserError("success_rule=any is for the infos, but success_return decides.")
    if config["sampler"] == "async" and config["actors_min_batch"] > config["actors_max_batch"]:
        raise UserError("actors.min_batch is more than actors.max_batch.")
    if config["eval_seeds"] == []:
        raise UserError("eval_seeds is empty. Give some seeds, or null.")
    if config["num_workers"] == 0 and (config["env_timeout"] or config["worker_restarts"]):
        raise UserError("env_timeout and worker_restarts need workers, but num_workers=0.")
    follows_evaluation = config["best_metric"].lstrip("-").startswith("eval/")
    if config["stop_at"] is not None and follows_evaluation and config["eval_interval"] is None:
        raise UserError(f"stop_at follows {config['best_metric']}, but eval_interval=null.")
    if config["schedule_actor_ramp"] and config["schedule_learning_rate"] == "adaptive":
        raise UserError(
            "schedule.actor_ramp and an adaptive rate follow one divergence. Choose one."
        )
    if config["clip_param"] is None and config["schedule_clip_param"] != "constant":
        raise UserError("schedule.clip_param is a factor on clip_param, which is null.")
    _check_tasks(config)
    if isinstance(config["env"], GivenEnv):
        _check_given_env(config["env"], config)
    check_device(config["device"])
    config["encoder"] = check_encoder(config["encoder"])
    if (config["optimizer"], config["optimizer_kwargs"]) != ("adam", {}):
        check_optimizer(config["optimizer"], config["optimizer_kwargs"])
    for name in ("learning_rate", "entropy_coef", "clip_param"):
        _check_schedule(f"schedule.{name}", config[f"schedule_{name}"], config["num_frames"])
    return config


def inert_keys(config: Mapping[str, Any], layout: Layout) -> set[str]:
    """Return the keys that other settings, or the spaces, leave with no effect."""
    config = DEFAULTS | dict(config)  # a trainer's own option may have taken a section's place
    has_std = layout.actions.continuous and config["action_distribution"] != "beta"
    normalizes_obs = config["normalize_obs"] and layout.observations.vector_size
    has_effect = {
        "scale_actions": has_std and config["action_distribution"] == "gaussian",
        "obs_clip": normalizes_obs,
        "reward_clip": config["normalize_reward"],
        "normalize_epsilon": normalizes_obs or config["normalize_reward"],
        "text_length": any(is_text(leaf) for _, leaf in leaves(layout.observation_space)),
        "log_std_init": has_std,
        "reset_std": has_std,
        "advantage_epsilon": config["normalize_advantage"],
        "gsde_interval": config["exploration"] == "gsde",
        "noise_beta": config["exploration"] == "colored",
        "freeze_normalizer": normalizes_obs,
        "replay_buffer_importance": config["replay_buffer_priority"],
        "sac_target_entropy": config["sac_learn_temperature"],
        "td3_target_noise_clip": config["td3_target_noise"],
        "self_play_interval": config["self_play_pool_size"],
        "self_play_sampling": config["self_play_pool_size"],
        "self_play_share": config["self_play_pool_size"] or config["self_play_opponent"],
        "self_play_kl_interval": config["self_play_kl_coef"],
        "gail_absorbing": config["gail_inputs"] != "final",
        "search_noise_alpha": config["search_noise_share"],
        "search_temperature": config["search_temperature_moves"],
    }
    return {key for key, effect in has_effect.items() if not effect}


def minibatch_size(num_envs: float, config: Mapping[str, Any]) -> int:
    samples = math.ceil(num_envs * config["rollout_steps"])
    if config["num_minibatches"]:
        return samples // config["num_minibatches"]
    return config["minibatch_size"] or min(samples, DEFAULT_MINIBATCH_SIZE)


def check_minibatches(num_envs: float, config: Mapping[str, Any]) -> int:
    """Refuse settings that do not fit the real number of environments. Return a minibatch's size."""
    samples = math.ceil(num_envs * config["rollout_steps"])
    size, count = config["minibatch_size"], config["num_minibatches"]
    if size and count and size * count != samples:
        raise UserError(f"Give minibatch_size={size} or num_minibatches={count}, not both.")
    for key in ("minibatch_size", "num_minibatches"):
        if (config[key] or 0) > samples:
            raise UserError(
                f"{key}={config[key]} is more than the {samples} samples of a rollout ({num_envs:g}"
                f" environments x {config['rollout_steps']} steps). Lower it, or raise rollout_steps"
                " or num_envs."
            )
    size = minibatch_size(num_envs, config)
    is_one_step = size == samples and config["ppo_epoch"] == 1
    adapts = config["schedule_learning_rate"] == "adaptive" or config.get("schedule_actor_ramp")
    if is_one_step and (config["target_kl"] or adapts):
        raise UserError(
            "target_kl, an adaptive rate and schedule.actor_ramp follow the KL divergence before each"
            " step, which is 0 when an update is one step. Raise ppo_epoch or num_minibatches."
        )
    return size


def _check_sharing(config: Mapping[str, Any]) -> None:
    count, sizes = config["shared_layers"], (config["hidden_size"], config["critic_hidden_size"])
    if any(isinstance(size, list) and len(size) > MOST_LAYERS for size in sizes):
        raise UserError(f"A network may have at most {MOST_LAYERS} hidden layers.")
    actor, critic = (widths(size or sizes[0], config["num_layers"])[:count] for size in sizes)
    if len(actor) < count or actor != critic:
        raise UserError(f"shared_layers={count}, but the networks begin {actor} and {critic}.")
    for key in ("critic_only_keys", "multi_agent_central_critic"):
        if count and config[key]:
            name = OPTIONS[key].name
            raise UserError(f"With {name} the inputs differ, so shared_layers must be 0.")


def _check_tasks(config: Mapping[str, Any]) -> None:
    tasks = config["curriculum_tasks"]
    if config["curriculum_kind"] != "none" and not tasks:
        raise UserError(f"curriculum={config['curriculum_kind']} needs a list of curriculum.tasks.")
    alike: dict[str, list[Task]] = {}  # objects of one class have the same key
    for position, task in enumerate(tasks):
        check_task(task, f"curriculum.tasks[{position}]")
        read = Task.read(task)
        earlier = alike.setdefault(key_of(vars(read)), [])
        if read in earlier:
            raise UserError(f"curriculum.tasks has {task} twice.")
        earlier.append(read)
    for name, task in config["eval_suites"].items():
        check_task(task, f"eval_suites.{name}")
        if not re.fullmatch(r"\w[\w.-]*", str(name)) or name == "info":
            raise UserError(
                f"The suite {name!r} needs a name of letters, digits, _ and -, and not info."
            )
    if config["failure_buffer_load_path"] and not config["failure_buffer_size"]:
        raise UserError("failure_buffer.load_path needs a failure_buffer.size.")


def _check_given_env(env: GivenEnv, config: Mapping[str, Any]) -> None:
    needs_others = {
        f"num_envs={config['num_envs']}": config["num_envs"] != env.num_envs,
        f"num_workers={config['num_workers']}": config["num_workers"] != 0,
        "sampler": config["sampler"] != "lockstep",
        "vec_env": config["vec_env"] != "builtin",
        "a curriculum": config["curriculum_kind"] != "none",
    }
    needs_others["eval_num_envs"] = config["eval_num_envs"] not in ("auto", 0)
    others = ("env_kwargs", "eval_env_kwargs", "eval_suites", "render", "render_eval")
    needs_others["fresh_instances"] = config["fresh_instances"]
    for name, is_used in (needs_others | {key: config[key] for key in others}).items():
        if is_used:
            raise UserError(
                f"env is one object, and {name} needs more to be built. Give what builds it:"
                " env=lambda: MyEnv()."
            )


def _check_schedule(name: str, schedule: Schedule | str, num_frames: int | None) -> None:
    if (schedule in ("linear", "cosine") or callable(schedule)) and num_frames is None:
        raise UserError(f"{name}={plain(schedule)} runs over the budget, but num_frames=null.")
    if isinstance(schedule, list):
        pairs = all(len(point) == 2 and min(point) >= 0 for point in schedule)
        if not schedule or not pairs or not all(a[0] < b[0] for a, b in pairwise(schedule)):
            raise UserError(f"{name} must be pairs of [frames, factor], with rising frames.")
