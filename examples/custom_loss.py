"""A loss of your own: successive actions should be alike (Mysore et al. 2021, arXiv:2012.06644).

python -m examples.custom_loss env=Pendulum-v1 smoothness=0.1
"""

from briskrl import Trainer, ppo_loss


class SmoothTrainer(Trainer):
    @classmethod
    def build_ppo(cls, smoothness: float = 0.1):
        def smooth_loss(agent, batch, settings):
            loss, statistics = ppo_loss(agent, batch, settings)
            now, after = (
                agent(observations, batch.state, batch.starts).policy.mode()
                for observations in (batch.observations, batch.next_observations)
            )
            change = (after - now)[batch.real].square().mean()
            return loss + smoothness * change, statistics | {"change": change}

        return super().build_ppo(loss=smooth_loss)


if __name__ == "__main__":
    SmoothTrainer.cli()
