"""The router, on small classes that are not trainers."""

import functools

import pytest

from briskrl import UserError
from briskrl.app.routing import Router, hook
from briskrl.app.schema import Schema


class Base:
    @classmethod
    @hook
    def build_agent(cls, envs, width, depth=1):
        return {"envs": envs, "width": width, "depth": depth}


def build(owner, **config):
    return Router(Schema(owner), {"width": 8, "other": 0, **config}).call("build_agent", envs="E")


def test_a_hook_gets_what_it_names_and_a_route_wins_over_the_config():
    assert build(Base) == {"envs": "E", "width": 8, "depth": 1}
    router = Router(Schema(Base), {"width": 8}, routes={"build_agent": {"width": 9}})
    assert router.call("build_agent", envs="E")["width"] == 9
    assert router.replace(width=7).call("build_agent", envs="E")["width"] == 7
    assert router.config == {"width": 8}


def test_super_fills_in_every_class_on_the_way_mixins_too():
    class Mixin:
        @classmethod
        def build_agent(cls, envs, extra=0):
            return super().build_agent(depth=extra) | {"seen": envs}

    class Passing(Mixin, Base):
        @classmethod
        def build_agent(cls, **kwargs):
            return super().build_agent() | {"kwargs": kwargs}

    class Mine(Passing):
        @classmethod
        def build_agent(cls):
            return super().build_agent()

    found = build(Mine, extra=5)
    assert (found["depth"], found["seen"], found["kwargs"]) == (5, "E", {"envs": "E", "extra": 5})


def test_an_argument_passes_an_override_that_does_not_name_it_and_is_never_lost():
    class Middle(Base):
        @classmethod
        def build_agent(cls, delegates):
            return super().build_agent() if delegates else {}

    class Mine(Middle):
        @classmethod
        def build_agent(cls):
            return super().build_agent(depth=7)

    assert build(Mine, delegates=True)["depth"] == 7
    with pytest.raises(UserError, match=r"Middle\.build_agent neither takes depth"):
        build(Mine, delegates=False)


def test_positional_arguments_pass_through_an_override():
    class Passing(Base):
        @classmethod
        def build_agent(cls, *args, **kwargs):
            return super().build_agent(*args, **kwargs)

    class Mine(Passing):
        @classmethod
        def build_agent(cls):
            return super().build_agent("mine", 3)

    assert build(Passing) == {"envs": "E", "width": 8, "depth": 1}
    assert build(Mine) == {"envs": "mine", "width": 3, "depth": 1}


def test_a_decorated_override_is_called_by_its_own_signature():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) | {"logged": sorted(kwargs)}

        return wrapper

    class Mine(Base):
        @classmethod
        @logged
        def build_agent(cls, width):
            return super().build_agent(width=2 * width)

    for _ in range(2):
        assert build(Mine) == {"envs": "E", "width": 16, "depth": 1, "logged": ["width"]}


def test_what_nobody_has_given_is_asked_for():
    with pytest.raises(UserError, match=r"Base\.build_agent needs width"):
        Router(Schema(Base), {}).call("build_agent", envs="E")
