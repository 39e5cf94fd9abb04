"""The keys that algorithms share, and PPO's: each one's type, default and meaning, and their checks.

Another algorithm declares its section beside its code, as do games, datasets and reward models.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from briskrl.curricula.tasks import Task, check_task, key_of
from briskrl.devices import can_capture_graphs, check_device
from briskrl.envs.given import GivenEnv
from briskrl.errors import UserError
from briskrl.extras import require
from briskrl.networks.encoders import check_encoder
from briskrl.networks.layers import widths
from briskrl.optimizers import check_optimizer
from briskrl.reporting.wandb_labels import check_wandb_labels
from briskrl.settings.options import AGENT, ENV, POLICY, SCORE, START, option
from briskrl.settings.stored_form import plain
from briskrl.spaces.sets import MOST_ELEMENTS
from briskrl.spaces.tree import is_text, leaves

MOST_LAYERS = 1024
DEFAULT_MINIBATCH_SIZE = 64
Auto = Literal["auto"]
Factory = str | Callable[..., object]
Schedule = Literal["constant", "linear", "cosine"] | list[list[float]] | Callable[[float], float]


def _has_std(run: Any) -> bool:
    return bool(run.layout.actions.continuous and run.action_distribution != "beta")


def _normalizes_obs(run: Any) -> bool:
    return bool(run.normalize_obs and run.layout.observations.vectors)


def _has_sets(run: Any) -> bool:
    return bool(run.layout.observations.sets)


def _has_graph(run: Any) -> bool:
    return any(each.is_edges for each in run.layout.observations.sets)


def _has_text(run: Any) -> bool:
    return any(is_text(leaf) for _, leaf in leaves(run.layout.observation_space))


# fmt: off
@dataclass
class Purpose:
    """What to do."""

    mode: Literal["train", "check", "eval", "record", "export"] = option("train", "train; check tests the environment; eval evaluates the policy at load_path; record saves that policy's episodes as a dataset; export saves it for use without PyTorch.", per_call=True)
    export_format: Literal["onnx", "c"] = option("onnx", "With mode=export: onnx writes policy.onnx; c writes policy.c, policy.h and policy_test.c.", per_call=True)
    config_file: Path | None = option(None, "A YAML file of settings. It overrides the defaults, and the command line overrides it.", per_call=True)
    algorithm: Factory = option("ppo", "On-policy: ppo, a2c or impala. Off-policy: dqn, r2d1, sac, td3 or ddpg. Board games: alphazero. Behavioural cloning: bc. Or your own Algorithm or Trainer subclass, as module:Class. Each changes the defaults of other keys.", names_code=True)
    seed: int = option(0, "The random seed. All other seeds are derived from it.", least=0)
    num_frames: int | None = option(100_000, "Total environment steps (frames) to train for, rounded up to whole updates. null trains until stopped.", least=1, free=True)


@dataclass
class Environment:
    """The environment."""

    env: Factory = option("CartPole-v1", "A registered id, module:Id-v0, module:callable, pettingzoo:id, openspiel:name or dm_env_rpc://host:port. In Python, also an environment or VecEnv object.", shapes=ENV)
    env_kwargs: dict[str, object] = option({}, "Keyword arguments for the environment. A mapping with a _target_ is instantiated.", shapes=ENV)
    eval_env_kwargs: dict[str, object] = option({}, "Overrides of env_kwargs for evaluation.", free=True, shapes=ENV | SCORE)
    wrappers: list[object] = option([], "Wrappers, innermost first: import paths, or mappings with a _target_ and arguments.", names_code=True, shapes=ENV)
    max_episode_steps: int | None = option(None, "Truncate episodes at this length. It replaces any registered time limit.", least=1, shapes=ENV)
    frame_stack: int = option(1, "How many of the latest observations to stack as the agent's input.", least=1, most=10_000, shapes=ENV)
    frame_padding: Literal["first", "zero"] | list[float] | dict[str, list[float]] = option("first", "What a stack holds for the frames before an episode: first repeats its first frame; zero is as SB3's VecFrameStack; or one frame's numbers, for a Dict by key.", shapes=ENV, needs=lambda run: run.frame_stack > 1)
    round_actions: bool = option(True, "Round the actions of an integer Box. false passes them on as floats, as SB3 does.", shapes=ENV)
    atari_preprocessing: bool = option(False, "Standard Atari preprocessing: up to 30 no-ops at reset, a frame skip of 4, and 84x84 greyscale frames.", shapes=ENV)
    atari_protocol: bool = option(False, "Clip rewards to their sign, end an episode at each lost life, and press FIRE at its start.", shapes=ENV)
    use_action_masks: bool = option(True, "Mask invalid actions, if the environment gives masks by info['action_mask'], an action_mask observation key or an action_masks() method.", shapes=ENV)
    critic_only_keys: list[str] = option([], "Keys of a Dict observation that only the critic sees (asymmetric actor-critic).", shapes=ENV)
    critic_groups: list[str] = option(["critic", "privileged_state"], "Observation groups of a batched simulator that only the critic sees. Ignored if critic_only_keys is set.", shapes=ENV, needs=lambda run: getattr(run.envs, "hides_groups", False))
    ignore_keys: list[str] | Literal["unsupported"] = option([], "Keys of a Dict observation to leave out. A part that cannot be encoded is refused unless it is named here. unsupported leaves out every such part, and every Sequence and Graph.", shapes=ENV)
    max_entities: int | Auto | dict[str, int] = option("auto", "The most elements that a Sequence may have, or nodes that a Graph may; or a mapping from the names of sets. auto finds it from the first observations, and makes more room when that is needed.", least=1, most=MOST_ELEMENTS, inert=True, needs=_has_sets)
    choose_from: str | None = option(None, "The key of a Sequence or Graph, or observation for the whole: the Discrete action is the position of one of its elements or nodes.", shapes=ENV)
    reward_weights: list[float] | dict[str, float] | None = option(None, "For a reward that is a vector or a dict: train on the sum with these weights. Each objective's return is logged, as in train/sum/reward_0.", shapes=ENV)
    step_infos: list[str] = option([], "Keys of each step's info to keep, as rollouts.extras[key]. Their sums over an episode are logged as train/sum/<key> and eval/sum/<key>.", free=True, shapes=ENV)
    env_conventions: bool = option(True, "Follow what the environment's library means by a success, a bound or a seed, and find out by play whether a game's agents are opposed. false takes its flags and spaces as they stand.", shapes=ENV)
    text_length: int = option(32, "How many tokens (words and punctuation marks) of a text observation the agent sees. 0 ignores text.", least=0, most=65_536, shapes=ENV, needs=_has_text)
    observe_previous_action: bool = option(False, "Add the previous action to the agent's input.", shapes=ENV)
    seed_episodes: bool | Auto = option("auto", "true seeds every reset, which an exact resume needs; false seeds only the first. auto seeds every reset unless that is slow or impossible.")
    fresh_instances: bool = option(False, "Create a new environment for every episode. Use it if reset leaves state behind from the previous episode.")
    stagger_steps: int = option(0, "Truncate the environments' first episodes at even intervals over this many steps, so that episodes of this fixed length do not all end together.", least=0)
    success_return: float | None = option(None, "An episode counts as a success if its return is at least this. null reads info['success'] or info['is_success'] instead.", shapes=ENV)
    success_rule: Literal["last", "any"] = option("last", "How to read success from the infos: last uses the episode's last value; any counts a success at any step.")


@dataclass
class Workers:
    """Parallel environments and workers."""

    num_envs: int = option(8, "The number of parallel environments.", least=1, most=262_144)
    num_workers: int | Auto = option("auto", "The number of worker processes that step the environments. 0 steps them in the main process. auto adds workers when they are likely to be faster, and steps some environments in the main process too.", least=0, most=1024, per_call=True)
    vec_env: Literal["builtin", "dummy", "subproc"] = option("builtin", "How to vectorise: builtin is briskrl's own pool; dummy and subproc are SB3's DummyVecEnv and SubprocVecEnv.")
    pin_workers: bool = option(False, "Pin each worker to its own CPU core.", per_call=True)
    env_timeout: float | None = option(None, "Treat a worker as hung if a step or reset takes this many seconds. Needs workers.", above=0, inert=True)
    worker_restarts: int = option(0, "How many times in total to restart an environment or a worker that fails. A deterministic environment's episode is repeated; any other's is excluded from the loss.", least=0, inert=True)
    restart_wait: float = option(60.0, "After such a failure, keep trying to rebuild the environment for this many seconds.", least=0, inert=True)
    env_threads: bool | int = option(0, "Step each process's environments on this many threads, or with true on one each. It is for thread-safe environments whose steps wait.", least=0, most=4096, per_call=True)
    cluster: object = option(None, "Run the environments on a Dask cluster: its scheduler's address or file, a mapping with the _target_ of a cluster to start, or in Python a Client.", per_call=True)


@dataclass
class Network:
    """The network."""

    encoder: dict[str, Any] | Factory = option("auto", "The feature extractor: auto, mlp, nature, impala, grid, or the import path of your own nn.Module.", names_code=True, shapes=POLICY)
    hidden_size: int | list[int] = option(64, "The width of the hidden layers, or a list of widths.", least=1, shapes=POLICY)
    num_layers: int = option(2, "The number of hidden layers, if hidden_size or critic_hidden_size is a single number.", least=0, most=MOST_LAYERS, shapes=POLICY)
    critic_hidden_size: int | list[int] | None = option(None, "The critic's hidden_size, if it differs from the actor's.", least=1, shapes=POLICY)
    shared_layers: int = option(0, "How many of the first hidden layers the actor and the critic share.", least=0, shapes=POLICY)
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = option("tanh", "The activation function: tanh, relu, elu, gelu or silu. In a turn-based game the default is relu.", shapes=POLICY)
    layer_norm: bool = option(False, "Add a LayerNorm before each hidden layer's activation.", shapes=POLICY)
    orthogonal_init: bool = option(True, "Initialise weights orthogonally, with a small gain in the actor's last layer. false uses PyTorch's default initialisation.", shapes=AGENT)
    recurrent: bool | Literal["gru", "lstm"] = option(False, "false, gru (or true) or lstm. The actor and the critic each get a recurrent layer before their hidden layers.", shapes=POLICY)
    recurrent_size: int = option(64, "The hidden size of each recurrent layer.", least=1, shapes=POLICY)
    entity_size: int = option(64, "The width of the layers that each element of a Sequence, or node of a Graph, goes through.", least=2, shapes=POLICY, needs=_has_sets)
    graph_layers: int = option(3, "Rounds of message passing: how many edges away a Graph's node can see.", least=1, most=MOST_LAYERS, shapes=POLICY, needs=_has_graph)
    normalize_obs: bool = option(True, "Normalise Box observations, except images, by their running mean and standard deviation.", shapes=POLICY)
    normalize_reward: bool = option(True, "Divide rewards by the running standard deviation of the discounted return.", shapes=POLICY, needs=lambda run: run.scales_rewards)
    obs_clip: float | None = option(None, "Clip normalised observations to plus or minus this value. null compresses values beyond 10 logarithmically instead.", above=0, shapes=POLICY, needs=_normalizes_obs)
    reward_clip: float | None = option(None, "Clip normalised rewards to plus or minus this value. null does not clip.", above=0, shapes=AGENT, needs=lambda run: run.normalize_reward and run.scales_rewards)
    normalize_epsilon: float = option(0.0, "Added to the variance in observation and reward normalisation. Variation smaller than its square root is then lost.", least=0, shapes=AGENT, needs=lambda run: _normalizes_obs(run) or run.normalize_reward)


@dataclass
class ContinuousActions:
    """Continuous actions."""

    action_distribution: Literal["gaussian", "squashed", "beta"] = option("gaussian", "gaussian, clipped to the action bounds; squashed, a tanh-squashed Gaussian; or beta. The last two are scaled to the bounds.", shapes=POLICY)
    scale_actions: bool | Auto = option("auto", "Rescale the Gaussian so that [-1, 1] spans the action bounds, whatever their units. auto does so if any action's range is under 0.5 or over 8.", shapes=POLICY, needs=lambda run: _has_std(run) and run.action_distribution == "gaussian")
    log_std_init: float | Auto = option("auto", "The Gaussian's initial log standard deviation, before scale_actions. For PPO with n continuous actions, auto is log(1 / sqrt(n)), but at least -0.35 for up to four actions, and -1 for more. For other algorithms it is 0.", shapes=AGENT, needs=_has_std)
    state_dependent_std: bool = option(False, "Let the actor output the standard deviation for each observation.", shapes=POLICY)
    exploration: Literal["white", "gsde", "colored"] = option("white", "The exploration noise: white is independent at each step; gsde is generalised state-dependent exploration; colored is correlated in time.", shapes=POLICY)
    gsde_interval: int | None = option(None, "For gsde: resample the noise matrix every this many steps. It is also resampled for each rollout.", least=1, shapes=AGENT, needs=lambda run: run.exploration == "gsde")
    noise_beta: float = option(0.5, "For colored: the noise's power spectrum is 1/f to this power. 1 is pink noise.", above=0, most=4, shapes=AGENT, needs=lambda run: run.exploration == "colored")


@dataclass
class Learning:
    """Learning."""

    rollout_steps: int = option(128, "Steps to collect from each environment per update.", least=1)
    minibatch_size: int | None = option(None, "Samples per minibatch. It is 64 if neither this nor num_minibatches is set.", least=1)
    num_minibatches: int | None = option(None, "Minibatches per epoch. An alternative to minibatch_size.", least=1)
    learning_rate: float = option(3e-4, "The learning rate. In Python, also a function of the remaining fraction of num_frames.", least=0)
    critic_learning_rate: float | None = option(None, "The learning rate of the critic's own layers. null uses learning_rate.", least=0)
    max_grad_norm: float | None = option(0.5, "Clip the gradient to this norm. null does not clip.", above=0)
    gamma: float = option(0.99, "The discount factor.", least=0, most=1)
    optimizer: Factory = option("adam", "The name of a class in torch.optim (case-insensitive), or an import path.", names_code=True)
    optimizer_kwargs: dict[str, object] = option({}, "Extra arguments for the optimiser. For adam, adamw and rmsprop, eps defaults to 1e-5.")


@dataclass
class Clipping:
    """PPO's loss and epochs."""

    ppo_epoch: int = option(10, "Epochs: how many times an update goes over the rollout.", least=1, most=100_000)
    critic_warmup_frames: int = option(0, "Train only the critic's own layers for this many frames at the start.", least=0)
    clip_param: float | None = option(0.2, "PPO's clip range: how far the probability ratio may move from 1. null does not clip.", above=0)
    clip_value: bool | float | None = option(False, "Clip the value loss too: true uses clip_param as the range, and a number sets its own range.", above=0)
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.")
    value_loss_coef: float = option(0.5, "The weight of the value loss (mean squared error).", least=0)
    normalize_advantage: bool = option(True, "Normalise the advantages of each minibatch to mean 0 and standard deviation 1.")
    advantage_noise: float | Auto = option("auto", "Normalised advantages are shrunk towards 0 if their standard deviation was below about this, so that the critic's noise cannot undo a solved task. auto is 0.05 with normalize_reward, and otherwise 0, as in SB3.", least=0, needs=lambda run: run.normalize_advantage)
    gae_lambda: float = option(0.95, "Lambda of generalised advantage estimation (GAE): 0 has the most bias, and 1 the most variance.", least=0, most=1)
    target_kl: float | None = option(None, "Stop an update early when a minibatch's KL divergence exceeds 1.5 times this.", above=0)
    constraints: dict[str, float] | None = option(None, "Limits on costs, as in {cost: 25}: keep the mean of an episode's sum of that info under each. With a minus before the key, the cost is the info's negative.", shapes=ENV)
    vtrace_rho: float = option(1.0, "With sampler=async: the clipping threshold of V-trace's importance weights (rho).", above=0)
    vtrace_c: float = option(1.0, "With sampler=async: the clipping threshold of V-trace's trace coefficients (c).", above=0)


@dataclass
class Computing:
    """Backend, sampler and device."""

    backend: Literal["auto", "fused", "torch"] = option("auto", "fused records the networks and the loss, and runs them with compiled CPU kernels; torch is plain PyTorch; auto uses fused where it can.", inert=True)
    sampler: Literal["lockstep", "alternating", "async"] = option("lockstep", "How rollouts are collected: lockstep steps all environments together; alternating steps half of them in workers while the policy acts for the other half; async lets each worker run at its own pace, also during updates.", free=True)
    device: str = option("auto", "cpu, cuda, cuda:1 or mps. auto uses a batched simulator's device; otherwise CUDA, if it is available and the network is large enough to benefit.", per_call=True)
    num_threads: int | Auto = option("auto", "CPU threads for the learner. auto uses as many available cores as help; with the torch backend, all for large networks and one for small ones.", least=1, most=1024, per_call=True)
    cuda_deterministic: bool = option(False, "Use only deterministic algorithms, so that CUDA runs are reproducible bit for bit.", inert=True)
    bf16: bool = option(False, "Run the networks' forward passes in bfloat16.", free=True)
    compile: bool = option(False, "Compile the loss with torch.compile.", inert=True, needs=lambda run: not (run.cuda_graphs and can_capture_graphs(run.device)))
    cuda_graphs: bool = option(False, "On CUDA, run action selection and each gradient step as CUDA graphs.", inert=True, needs=lambda run: can_capture_graphs(run.device))


@dataclass
class Evaluation:
    """Evaluation."""

    eval_interval: int | Auto | None = option("auto", "Frames between evaluations. There is also one at the start and one at the end. auto gives ten, or fewer if they are costly, but for PPO one at least every 50,000 frames. null turns all of them off.", least=1, inert=True)
    eval_episodes: int = option(10, "Episodes per evaluation.", least=1, most=1_000_000, free=True, shapes=SCORE)
    eval_num_envs: int | Auto = option("auto", "The number of evaluation environments. 0 evaluates on the training environments. auto uses up to num_envs if the seed determines the episode, and otherwise one.", least=0, most=262_144, inert=True)
    eval_seeds: list[int] | None = option(None, "The seeds of the evaluation episodes. null derives eval_episodes seeds from the run's seed.", least=0, free=True, shapes=SCORE)
    eval_steps: int = option(27_000, "Stop an evaluation episode at this length, and count it as unfinished.", least=1, free=True, shapes=SCORE)
    eval_deterministic: bool = option(True, "Evaluate with the most likely action. false samples actions.", free=True, shapes=ENV | SCORE)
    eval_suites: dict[str, object] = option({}, "Extra named tasks to play at each evaluation, logged as eval/<name>/...", free=True, shapes=ENV | SCORE)
    best_metric: str = option("eval/return", "The metric that best.pt, stop_at and sweepers use. Higher is better; prefix it with a minus if lower is better.", free=True)
    stop_at: float | None = option(None, "Stop training when best_metric reaches this value.", free=True)
    render: bool = option(False, "Render training episodes, or with mode=eval the evaluation episodes: in a window, or as videos if there is no display.", per_call=True)
    render_eval: bool = option(False, "Render episodes of each evaluation during training: in a window, or as videos if there is no display.", inert=True)
    render_episodes: int = option(1, "How many episodes to render per evaluation, and per evaluation suite.", least=1, inert=True)
    render_interval: int = option(100_000, "Frames between videos of training episodes.", least=1, inert=True)


@dataclass
class Saving:
    """Checkpoints and logging."""

    log_dir: Path | None = option(None, "The run folder. If it already has a checkpoint, that run resumes. null creates a new folder under outputs/.", per_call=True)
    load_path: Path | None = option(None, "Start from the policy that this run folder stands for, or from this checkpoint, with its environment and network settings. Also takes the zip of an SB3 PPO, DQN, SAC, TD3 or DDPG model.", shapes=START)
    vec_normalize_path: Path | None = option(None, "The VecNormalize file that belongs to the SB3 zip at load_path, or none if it has none.", shapes=START)
    load_partial: bool = option(False, "Load the weights at load_path that still fit when the spaces or the network have changed, and list the rest.", shapes=START)
    reset_std: bool = option(False, "After loading load_path, reset the policy's standard deviation to log_std_init.", shapes=START, needs=_has_std)
    freeze_normalizer: bool = option(False, "Do not update the observation statistics. They stay as loaded, or as estimated from the initial random steps.", needs=_normalizes_obs)
    resume_ignore: list[str] = option([], "Keys that may differ when a run resumes, such as env_kwargs.scratch_dir. code declares that a change of code, Trainer or network does not matter. replay_buffer also lets a run resume without the frames of any damaged chunk.", per_call=True)
    trust_code: bool = option(False, "Let the settings stored with a run import code, call resolvers and name remote addresses that you have never given yourself. Set it only for a folder whose author you trust.", per_call=True)
    log_interval: int | Auto = option("auto", "Frames between rows of logged metrics. auto gives a hundred rows, and for PPO one at least every 10,000 frames.", least=1, inert=True)
    save_interval: int | None = option(500_000, "Frames between checkpoints. One is also saved at the end.", least=1, inert=True)
    save_minutes: float | None = option(3.0, "Save a checkpoint at least this often, in minutes.", above=0, inert=True)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints to keep.", least=2, inert=True)
    callbacks: list[object] = option([], "Callback objects, classes, import paths, or mappings with a _target_.", free=True, names_code=True)
    html_report: bool = option(True, "Write report.html during the run and at its end, with the curves, the settings and any warnings.", inert=True)
    tensorboard: bool = option(False, "Also log to TensorBoard, in the run folder.", inert=True)
    use_wandb: bool = option(True, "Also log to Weights & Biases (wandb).", inert=True)
    name: str | None = option(None, "The run's name in wandb. null uses WANDB_NAME, or else the run folder's name, or in a sweep the overrides.", inert=True)
    group: str | None = option(None, "The run's group in wandb. null uses WANDB_RUN_GROUP, or else the sweep folder's name.", inert=True)


@dataclass
class Schedules:
    """Schedules."""

    section = "schedule"
    learning_rate: Schedule | Literal["auto", "adaptive"] = option("auto", "A multiplier on learning_rate: auto, which for PPO and SAC is 1 / (1 + rounds / 250) down to 0.2, and for other algorithms constant; constant; linear or cosine, which decay from 1 to 0 over num_frames; a list of [frames, multiplier] points, interpolated linearly; adaptive, which keeps the KL divergence near kl_target, within a factor of 30; or in Python, a function of the remaining fraction of num_frames.")
    entropy_coef: Schedule = option("constant", "A multiplier on entropy_coef. Takes the same values as schedule.learning_rate, except auto and adaptive.")
    clip_param: Schedule = option("constant", "A multiplier on clip_param. Takes the same values as schedule.learning_rate, except auto and adaptive.")
    actor_ramp: bool = option(False, "Warm up the actor's learning rate: start at 1% of its setting, and raise it only while the KL divergence stays near kl_target. This protects a loaded policy that is nearly deterministic.")
    kl_target: float = option(0.01, "The target KL divergence for adaptive and actor_ramp. The learning rate is divided by 1.5 after an update above twice the target, and multiplied by 1.5 after one below half of it.", above=0)


@dataclass
class Curriculum:
    """A curriculum."""

    section = "curriculum"
    kind: Literal["none", "staged", "adaptive"] = option("none", "The type of curriculum. Set it with curriculum=none, staged or adaptive.", shapes=ENV)
    tasks: list[object] = option([], "The tasks, easiest first. Each may have env, env_kwargs, options (passed to reset) and setting (passed to the environment's set_curriculum).", shapes=ENV)
    window: int = option(100, "How many recent episodes a task's success rate is computed from. Replayed episodes do not count.", least=1)
    threshold: float = option(0.8, "For staged: the success rate at which training moves to the next task.", least=0, most=1)
    rehearsal: float = option(0.1, "For staged: the fraction of episodes that use earlier tasks.", least=0, most=0.99)
    floor: float = option(0.1, "For adaptive: the fraction of episodes that is spread evenly over all tasks.", least=0, most=1)


@dataclass
class FailureBuffer:
    """Replaying episodes."""

    section = "failure_buffer"
    size: int | None = option(None, "How many episodes (a seed and a task each) to keep for replaying. null or 0 turns the buffer off.", least=0)
    priority: Literal["failure", "plr"] = option("failure", "Which episodes to replay: failure keeps failed episodes until they are solved; plr is Prioritized Level Replay.")
    target: float = option(0.75, "For failure: replay often enough to keep the overall success rate near this value.", least=0, most=1)
    share: float = option(0.5, "For plr: the fraction of episodes that are replays.", least=0, most=0.99)
    temperature: float = option(1.0, "For plr: the temperature of rank-based sampling. Lower values favour the top-ranked episodes more.", above=0)
    staleness: float = option(0.3, "For plr: the staleness coefficient, which favours episodes that have not been played for a while.", least=0, most=1)
    load_path: Path | None = option(None, "Fill the buffer at the start from a failure_buffer.jsonl, or from a run folder that has one.", shapes=START)


@dataclass
class Actors:
    """The asynchronous sampler."""

    section = "actors"
    inference: Literal["auto", "workers", "central"] = option("auto", "With sampler=async, where actions are computed: workers; or central, in dynamic batches in the learner's process. auto uses the workers for a small actor that runs entirely on the fused backend.", free=True)
    min_batch: int = option(1, "For central inference: how many environments to wait for before computing actions.", least=1, free=True)
    max_batch: int = option(1024, "For central inference: the most environments in one batch. One worker's environments are never split.", least=1, free=True)
    timeout: float = option(0.002, "For central inference: how many seconds to wait for min_batch.", least=0, free=True)
    queue: int = option(2, "With sampler=async: a worker pauses when this many of its unrolls are waiting for the learner.", least=1, free=True)
    max_lag: int = option(20, "With sampler=async: drop an unroll that began more than this many updates ago.", least=0, free=True)


@dataclass
class Wandb:
    """Weights & Biases."""

    section = "wandb"
    project: str | None = option(None, "The wandb project. null uses WANDB_PROJECT, or else briskrl.", inert=True)
    entity: str | None = option(None, "The wandb team or user.", inert=True)
    tags: list[str] = option([], "Tags for the wandb run.", inert=True)
    mode: Literal["auto", "online", "offline", "disabled"] = option("auto", "auto follows WANDB_MODE if it is set. Otherwise it is online if you are logged in, and offline if not.", inert=True)
    save_best: bool = option(False, "At the end, upload best.pt and config.yaml as an artifact.", inert=True)


@dataclass
class Config(Saving, Evaluation, Computing, Clipping, Learning, ContinuousActions, Network, Workers, Environment, Purpose):
    """The keys that are in no section, as an `Algorithm` reads them."""
# fmt: on


SECTIONS = (Config, Schedules, Curriculum, FailureBuffer, Actors, Wandb)


def validate(config: dict[str, Any]) -> dict[str, Any]:
    """Refuse settings that cannot go together. Each has been checked by itself."""
    if config["recurrent"] is True:
        config["recurrent"] = "gru"
    if config["mode"] in ("eval", "record", "export") and not config["load_path"]:
        raise UserError(f"mode={config['mode']} needs load_path: a run's folder or a checkpoint.")
    if config["export_format"] != "onnx" and config["mode"] != "export":
        raise UserError(f"export_format={config['export_format']} needs mode=export.")
    for key in ("load_partial", "reset_std"):
        if config[key] and not config["load_path"]:
            raise UserError(f"{key}=true needs load_path.")
    if config["tensorboard"]:
        require("tensorboard", "tensorboard", "tensorboard=true")
    check_wandb_labels(config)
    _check_sharing(config)
    if config["success_rule"] == "any" and config["success_return"] is not None:
        raise UserError("success_rule=any is for the infos, but success_return decides.")
    if config["sampler"] == "async" and config["actors_min_batch"] > config["actors_max_batch"]:
        raise UserError("actors.min_batch is more than actors.max_batch.")
    if config["reward_weights"] is not None and not config["reward_weights"]:
        raise UserError("reward_weights is empty. Give one for each objective, or null.")
    if config["eval_seeds"] == []:
        raise UserError("eval_seeds is empty. Give some seeds, or null.")
    if config["num_workers"] == 0 and (config["env_timeout"] or config["worker_restarts"]):
        raise UserError("env_timeout and worker_restarts need workers, but num_workers=0.")
    if config["cluster"] is not None:
        require("distributed", "cluster", "cluster")
        if config["num_workers"] == 0 or config["vec_env"] != "builtin":
            raise UserError(
                "cluster needs briskrl's own workers. Leave out num_workers=0 and vec_env."
            )
    if config["env_threads"] and config["vec_env"] != "builtin":
        raise UserError("env_threads needs vec_env=builtin.")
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
    adapts = config["schedule_learning_rate"] == "adaptive" or config["schedule_actor_ramp"]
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
    for name in ("critic_only_keys", "multi_agent.central_critic"):
        if count and config[name.replace(".", "_")]:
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
