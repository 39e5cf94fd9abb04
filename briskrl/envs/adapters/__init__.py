"""One adapter for each outside interface, to the step contract of `envs/contract.py`."""

from briskrl.envs.adapters.envpool import EnvPoolEnvs
from briskrl.envs.adapters.gymnasium_vector import VectorEnvs
from briskrl.envs.adapters.sb3 import Sb3Envs
from briskrl.envs.contract import Envs
from briskrl.envs.identity import is_from_envpool, is_rsl_rl, is_simulator
from briskrl.envs.wrapping import kinds_of
from briskrl.errors import UserError
from briskrl.spaces.layout import Encoding


def adapt(env: object, encoding: Encoding, seed: int) -> Envs:
    """Return any supported kind of vector environment as `Envs`."""
    if isinstance(env, Envs):
        return env
    if is_from_envpool(env):  # it is also a gymnasium.Env, and so would pass for a simulator
        return EnvPoolEnvs(env, encoding, seed)
    if is_rsl_rl(env):  # these two import torch, which a worker never needs
        from briskrl.envs.adapters.rsl_rl import RslRlFacade

        return VectorEnvs(RslRlFacade(env), encoding, seed)
    if "VecEnv" not in kinds_of(env) and is_simulator(env):
        from briskrl.envs.adapters.simulator import SimulatorFacade

        return VectorEnvs(SimulatorFacade(env), encoding, seed)
    if not hasattr(env, "num_envs") or not hasattr(env, "step"):
        raise UserError(f"make_vec_envs must return a vector environment, not {env!r}.")
    return (Sb3Envs if "VecEnv" in kinds_of(env) else VectorEnvs)(env, encoding, seed)
