"""A trainer for torchrun that leaves, in the working directory, what each rank saw."""

import os
import time
from pathlib import Path

import torch

from briskrl import Callback, Trainer
from briskrl.ppo import PPO


class Recording(PPO):
    def loss(self, agent, batch, settings):
        if not (path := Path(f"first{self.group.rank}.pt")).exists():
            torch.save((agent.state_dict(), batch._asdict(), settings), path)
        return super().loss(agent, batch, settings)


class Witness(Callback):
    def on_start(self, run):
        self.deadly = Path("kill").exists() and Path("kill").read_text()

        def keep_gradient(*_):
            if not (path := Path(f"gradient{run.rank}.pt")).exists():
                torch.save([each.grad for each in run.agent.parameters()], path)

        if run.settings.get("recording"):
            run.optimizer.register_step_pre_hook(keep_gradient)

    def on_episode(self, run, episode):
        with open(f"episodes{run.rank}.txt", "a") as file:
            print(episode.seed, episode.return_, episode.task, file=file)

    def on_update(self, run):
        modules = torch.nn.ModuleList(filter(None, [run.agent, run.reward_model]))
        state = b"".join(each.numpy().tobytes() for each in modules.state_dict().values())
        Path(f"state{run.rank}-{run.frames}").write_bytes(state)
        if self.deadly == str(run.frames):
            if run.rank == 0:
                time.sleep(60)  # so that its agent restarts it without having seen it fail
            else:
                Path("kill").unlink()
                os.kill(os.getpid(), 9)


class Ranked(Trainer):
    @classmethod
    def build_ppo(cls, recording=False):
        ppo = super().build_ppo()
        return Recording(**vars(ppo)) if recording else ppo


if __name__ == "__main__":
    Ranked.cli()
