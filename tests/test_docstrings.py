"""Each public name has an example that runs, and annotations that resolve."""

import doctest
import inspect
import typing

import pytest

import jnpu
import jnpu.plot


def public_objects():
    for name, value in vars(jnpu).items():
        if name[0] != "_" and not inspect.ismodule(value):
            yield name, value
    for module in (jnpu.ops, jnpu.random, jnpu.races, jnpu.plot, jnpu.npu):
        for name in module.__all__:
            yield f"{module.__name__.removeprefix('jnpu.')}.{name}", getattr(module, name)


PUBLIC = dict(public_objects())


def examples(name):
    """Those of the object, and of its methods if it is a class."""
    found = doctest.DocTestFinder().find(PUBLIC[name], name, globs={})
    return [test for test in found if test.examples]


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


@pytest.mark.parametrize("name", [name for name in PUBLIC if examples(name)])
def test_the_examples_print_what_they_say(name, everyday_promotion, tmp_path, monkeypatch):
    if name in ("from_torch", "tensor_parallel", "npu.install", "npu.key"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for test in examples(name):
        runner.run(test, out=report.append)
    assert runner.tries
    assert not runner.failures, "".join(report)


def test_every_public_name_has_an_example():
    names = [name for name, value in PUBLIC.items() if not is_error(value)]
    assert len(names) > 50
    assert [name for name in names if ">>>" not in (PUBLIC[name].__doc__ or "")] == []


def test_every_error_says_when_it_is_raised():
    errors = [value for value in PUBLIC.values() if is_error(value)]
    assert errors
    assert [error for error in errors if not vars(error)["__doc__"]] == []


def annotated_parts(value):
    yield value
    if inspect.isclass(value):
        for name, member in vars(value).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if inspect.isfunction(function) and (name[0] != "_" or name == "__init__"):
                yield function


@pytest.mark.parametrize("name", PUBLIC)
def test_annotations_resolve(name):
    for part in annotated_parts(PUBLIC[name]):
        assert set(typing.get_type_hints(part)) >= set(inspect.get_annotations(part))
