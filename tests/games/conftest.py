import pytest

from tests import helpers


@pytest.fixture(autouse=True)
def _for_any_algorithm(monkeypatch):
    monkeypatch.delitem(helpers.QUICK, "ppo_epoch")
