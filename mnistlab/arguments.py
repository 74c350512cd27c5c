"""Checking the arguments of the public functions against their annotations, so that a slip is named."""

import functools
import inspect
import numbers
import os
from collections import abc
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mnistlab.errors import InputError, unknown

WORDS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    os.PathLike: "a path",
    abc.Callable: "a function",
    abc.Mapping: "a dict",
    abc.Sequence: "a list",
    tuple: "a tuple",
}


def plain(value: Any) -> Any:
    """NumPy's scalars, and tensors of one value, as Python's."""
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar else value


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is Literal:
        return isinstance(value, str) and value in get_args(hint)
    if kind is bool:
        return value in (0, 1) if isinstance(value, int) else False
    if kind is abc.Sequence:  # programs give a generator or a set as well
        items = value if isinstance(value, list | tuple) else ()
        return isinstance(value, abc.Iterable) and all(_fits_any(each, get_args(hint)[0]) for each in items)
    if kind is Any or not isinstance(kind, type):
        return True
    return isinstance(value, {float: numbers.Real, dict: abc.Mapping}.get(kind, kind))


def _fits_any(value: Any, hint: Any) -> bool:
    return any(_fits(value, each) for each in _choices(hint))


def _described(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return " or ".join(map(repr, get_args(hint)))
    return WORDS.get(kind := get_origin(hint) or hint, f"a {getattr(kind, '__name__', kind)}")


def checked[F: Callable[..., Any]](function: F) -> F:
    signature, title = inspect.signature(function), function.__qualname__.removesuffix(".__init__")

    def check(name: str, value: Any, hint: Any) -> Any:
        value = plain(value)
        value = os.fspath(value) if isinstance(value, os.PathLike) and not _fits_any(value, hint) else value
        if hint is not inspect.Parameter.empty and not _fits_any(value, hint):
            wanted = " or ".join(dict.fromkeys(map(_described, _choices(hint))))
            raise InputError(f"{title}() was given {value!r:.60} for {name}\nGive {wanted}")
        return value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            for name in [name for name in kwargs if f"unexpected keyword argument '{name}'" in str(error)]:
                raise unknown(f"argument of {title}():", name, signature.parameters) from None
            raise InputError(f"{title}(): {error}\nSee help(mnistlab.{title})") from None
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(check(name, each, parameter.annotation) for each in value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                bound.arguments[name] = {k: check(k, each, parameter.annotation) for k, each in value.items()}
            else:
                bound.arguments[name] = check(name, value, parameter.annotation)
        return function(*bound.args, **bound.kwargs)

    call.__module__ = "mnistlab"  # where pickle will look for it
    return call  # type: ignore[return-value]
