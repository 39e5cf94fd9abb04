"""What a pool keeps of `set_attr`, when a worker is replaced."""

from contextlib import closing

from briskrl.envs.crew import WorkerConfig
from briskrl.envs.make import EnvRecipe
from briskrl.envs.pool import Pool
from briskrl.envs.restarts import Supervision
from briskrl.spaces.layout import Encoding


def restarting_pool():
    config = WorkerConfig(workers=1, parent_steps=False, rules=Supervision(restarts=1, wait=20))
    pool = Pool(EnvRecipe("CartPole-v1"), 1, 0, Encoding(), config)
    pool.set_attr("gravity", 1.0)  # as a callback does at each start
    pool.set_attr("length", 1.0)
    return closing(pool)


def test_a_value_that_was_set_just_before_a_restart_is_saved():
    with restarting_pool() as pool:
        pool.reset()
        pool.set_attr("gravity", 2.0)
        pool.workers[0].process.kill()
        assert pool.get_attr("gravity") == [2.0] and pool.get_attr("length") == [1.0]
        (state,) = pool.own_states()
        assert state and state["set"] == {"gravity": 2.0}


def test_a_value_that_a_resume_has_restored_outlasts_a_restart():
    with restarting_pool() as pool:
        pool.restore_own_states([{"now": None, "at_reset": None, "set": {"gravity": 2.0}}])
        pool.reset()
        pool.workers[0].process.kill()
        assert pool.get_attr("gravity") == [2.0] and pool.get_attr("length") == [1.0]
        assert pool.own_states()[0]["set"] == {"gravity": 2.0}
