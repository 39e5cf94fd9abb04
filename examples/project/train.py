"""A Hydra app of your own, with its own groups, and briskrl's presets beside them.

python train.py -m net=small,large seed=1,2 log_dir=runs
"""

import gymnasium as gym
import hydra
from omegaconf import DictConfig

from briskrl import Trainer


class PoleTrainer(Trainer):
    @classmethod
    def make_env(cls, pole_length: float):  # pole.length in the config
        env = gym.make("CartPole-v1")
        env.unwrapped.length = pole_length
        env.unwrapped.polemass_length = env.unwrapped.masspole * pole_length
        return env

    @classmethod
    def build_agent(cls, width: int, depth: int):  # net.width and net.depth
        return super().build_agent(hidden_size=[width] * depth)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    return PoleTrainer.main(cfg)


if __name__ == "__main__":
    main()
