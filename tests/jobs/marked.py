"""Functions to mark, and what a program can see of them. It prints the same with any mark."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import pickle
import traceback
import types
import warnings
import weakref
from dataclasses import dataclass


def recurse(depth):
    try:
        return recurse(depth + 1)
    except RecursionError:
        return depth


def let_go(first, *, second=None, **_rest):
    references = weakref.ref(first), weakref.ref(second)
    del first, second
    return [reference() is None for reference in references]


def let_go_later(value):
    reference = weakref.ref(value)
    del value
    yield reference() is None


def warn():
    warnings.warn("old", stacklevel=2)
    logging.warning("old", stacklevel=2)


@dataclass(frozen=True)
class FrozenError(Exception):
    pass


def fail():
    raise FrozenError


def parameters(a, b=2, /, c=3, *rest, d, e=5, **more):
    return a, b, c, rest, d, e, more


@types.coroutine
def old_style():
    return (yield from asyncio.sleep(0, "slept"))


def echo():
    try:
        sent = yield "first"
        yield sent
    except KeyError:
        yield "caught"
    return "returned"


def counting():
    yield 1
    yield 2


async def stream():
    try:
        yield (yield Value())
    except KeyError:
        yield "caught"


def decorated(function):
    return functools.wraps(function)(lambda *args: function(*args))


@decorated
def shares_code():
    pass


@decorated
def not_marked():
    pass


class Base:
    def inherited(self, depth):
        warnings.warn("old", stacklevel=2)
        return depth and self.inherited(depth - 1)


class Derived(Base):
    pass


class Value:
    pass


def raised(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError


async def use_coroutines():
    items = stream()
    is_gone = weakref.ref(await items.asend(None))() is None
    return await old_style(), is_gone, await items.asend(7), await items.athrow(KeyError())


def observe():
    seen = {"depth": recurse(0), "second depth": recurse(0)}
    seen["let go"] = let_go(Value(), second=Value())
    later = let_go_later(Value())
    seen["let go later"] = list(later)
    logged = []
    logging.getLogger().addFilter(lambda record: logged.append(record.funcName))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn()
        Derived().inherited(1)
        seen["unbound"] = Derived.inherited(self=Derived(), depth=0), Derived.inherited(None, 0)
    seen["warned"], seen["logged"] = [warning.lineno for warning in caught], logged
    seen["traceback"] = [frame.name for frame in traceback.extract_tb(raised(fail).__traceback__)]
    seen["arguments"] = parameters(1, d=4), parameters(1, 0, 0, 0, d=0, a=0)
    seen["refused"] = str(raised(parameters)), str(raised(lambda: echo(1)))
    seen["described"] = [
        (str(inspect.signature(function)), function.__code__.co_argcount, kind(function))
        for function in (parameters, echo, stream, old_style)
        for kind in (inspect.isgeneratorfunction, inspect.isasyncgenfunction, inspect.getsource)
    ]
    seen["pickled"] = pickle.loads(pickle.dumps(parameters)) is parameters
    items = echo()
    seen["generator"] = next(items), items.send(7), items.throw(KeyError())
    seen["returned"] = raised(items.__next__).value
    with contextlib.closing(counting()) as closed:
        next(closed)
    next(counting())
    seen["coroutines"] = asyncio.run(use_coroutines())
    shares_code(), not_marked()
    print(json.dumps(seen))
