"""The questions about the call stack, and the examples that define the words of `core/`."""

import doctest

import pytest

from minimoment.core import blocks, introspection, roles, shards


def library(name):
    """A module whose `Engine.backward` calls what it is given, with a local variable `loss`."""
    source = "class Engine:\n    def backward(self, call, loss=None):\n        return call()"
    namespace = {"__name__": name}
    exec(source, namespace)
    return namespace["Engine"]()


def test_a_package_matches_its_modules_and_no_longer_name():
    def ask():
        questions = [("toy",), ("toy.run", "backward"), ("toy.run", "step"), ("toy.ru",), ("to",)]
        return [introspection.called_from(*question) for question in questions]

    assert library("toy.run").backward(ask) == [True, True, False, False, False]
    assert not any(ask())


def test_the_direct_caller_is_only_the_nearest():
    def ask():
        return introspection.direct_caller()

    assert library("toy").backward(ask) == ("toy", "backward")
    assert library("toy").backward(lambda: ask()) == (__name__, "<lambda>")


def test_nested_calls_are_counted_and_listed_innermost_first():
    outer, inner = library("toy"), library("toy")

    def ask():
        return (
            introspection.count_running_calls("backward", ["toy"]),
            list(introspection.calling_objects("toy")),
            list(introspection.caller_variables("loss", ["toy"])),
        )

    assert outer.backward(lambda: inner.backward(ask, loss=2), 1) == (2, [inner, outer], [2, 1])
    assert ask() == (0, [], [])


@pytest.mark.parametrize("module", [roles, blocks, shards])
def test_the_examples_in_core(module):
    failed, tried = doctest.testmod(module)
    assert failed == 0 < tried
