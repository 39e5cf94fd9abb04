"""From its settings to a replay buffer."""

import dataclasses
import math
from functools import partial

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.devices import CPU
from briskrl.envs.contract import EnvFailure, Envs
from briskrl.envs.goal_infos import GOAL_FUNCTIONS, read_infos
from briskrl.errors import UserError
from briskrl.memory import place_replay_buffer
from briskrl.replay.batches import SequenceReader, TransitionReader
from briskrl.replay.buffer import ReplayBuffer
from briskrl.replay.goal_rules import GoalFunction, GoalRules, Goals
from briskrl.replay.hindsight import Hindsight, goal_parts
from briskrl.replay.ring import Ring, RingShape
from briskrl.replay.selection import Prioritized, Uniform
from briskrl.replay.settings import ReplaySettings

_DEFAULT_GOALS = 4  # for `hindsight=true`
_BYTES_FOR_SELECTION = 17  # of each slot: its priority, its episode's end, and a flag


def replay_buffer(
    envs: Envs,
    agent: Agent,
    device: torch.device,
    settings: ReplaySettings,
    gamma: float,
    frame_stack: int,
    sequences: tuple[int, int] | None,
) -> ReplayBuffer:
    """Build the buffer.

    Args:
        sequences: their burn-in and their length, if it holds any. They overlap by half.
    """
    size, n_step, count = settings.size, settings.n_step, envs.num_envs
    priority, hindsight = settings.priority, settings.hindsight
    shape = RingShape(envs.layout, count, math.ceil(size / count), agent.state_size, frame_stack)
    if sequences:
        span, stride = sum(sequences) + n_step, math.ceil(sequences[1] / 2)
        shape = dataclasses.replace(shape, span=span, stride=stride)
    if shape.length < (least := max(shape.least_length, 2 * n_step)):
        raise UserError(
            f"replay_buffer.size={size} is too small for these settings: each of {count}"
            f" environments needs {least} slots."
        )
    host_bytes = _BYTES_FOR_SELECTION * shape.capacity
    try:
        ring = Ring(shape, place_replay_buffer(shape.nbytes, host_bytes, device))
    except torch.OutOfMemoryError:  # another job has taken the card's memory in the meantime
        ring = Ring(shape, place_replay_buffer(shape.nbytes, host_bytes, CPU))
    selection = Prioritized(ring, priority, settings.importance) if priority else Uniform(ring)
    if sequences:
        return ReplayBuffer(ring, selection, SequenceReader(ring.slots, gamma, n_step, *sequences))
    if not hindsight:
        return ReplayBuffer(ring, selection, TransitionReader(ring.slots, gamma, n_step))

    goals = _DEFAULT_GOALS if hindsight is True else hindsight
    relabelling = Hindsight(ring, goals, _goal_rules(envs, settings.check_goals))
    reader = TransitionReader(ring.slots, gamma, n_step, relabelling.desired.columns)
    return ReplayBuffer(ring, selection, reader, relabelling)


def _goal_rules(envs: Envs, check_goals: bool) -> GoalRules:
    layout = envs.layout
    space = goal_parts(layout)[1].space
    shape = space.shape or ()
    # More goals than any axis is long, so that a function which reduces the wrong one is found.
    zeros = np.zeros((math.prod(shape) + 1, *shape), space.dtype)
    size = sum(1 + math.prod(each.shape) for each in layout.encoding.kept_infos)
    infos = read_infos(layout.encoding.kept_infos, np.ones((len(zeros), size)))
    goals = Goals(zeros, zeros, infos)
    reward, terminated = (_goal_function(envs, name, goals) for name in GOAL_FUNCTIONS)
    if reward is None:
        raise UserError(
            "replay_buffer.hindsight needs the environment's"
            " compute_reward(achieved_goal, desired_goal, info)."
        )
    rules = GoalRules(space, reward, terminated, check_goals)
    rules.try_functions(goals)
    return rules


def _goal_function(envs: Envs, name: str, goals: Goals) -> GoalFunction | None:
    """Return the first environment's method, if it has it and it is implemented."""
    function = partial(_call_first_env, envs, name)
    try:
        function(*goals)
    except (EnvFailure, AttributeError, NotImplementedError) as error:
        if f"'{name}'" in f"{error}" or "NotImplementedError" in f"{error!r}":
            return None
        raise UserError(
            f"For hindsight, {name} gets a batch of goals and an array of infos, and it fails."
            f"\n{error}"
        ) from None
    return function


def _call_first_env(envs: Envs, name: str, *arguments: np.ndarray) -> object:
    return envs.env_method(name, *arguments, indices=[0])[0]
