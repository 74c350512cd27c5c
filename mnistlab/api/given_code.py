"""Writing a model that exists only in memory to a file, so that it can be hashed, read and replayed.

What cannot be imported, such as a class from a notebook's cell, is copied as source, with all that it names.
Other values are stored beside that file. Training then uses the file, so what is trained is what was stored.
"""

import ast
import inspect
import linecache
import pickle
import pkgutil
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from mnistlab.errors import InputError
from mnistlab.files import write_text
from mnistlab.records.sources import GIVEN

ADVICE = "Move the model to a .py file and import it, or leave that out of it"
HEADER = '''\
"""What was given to mnistlab.train, with all that it needs."""

from __future__ import annotations

'''
LOADER = """\
def _stored(name):
    import torch

    return torch.load(__file__.removesuffix("py") + name + ".pt", weights_only=False)
"""
Definition = ast.ClassDef | ast.FunctionDef | ast.Lambda


def write_model(model: object, folder: Path) -> tuple[str, str]:
    """Gives the model as FILE.py:NAME, and what to call it."""
    writer = _Writer(folder)
    if isinstance(model, nn.Module):
        writer.lines.append(f"def build():\n    return {writer.expression(model, type(model).__name__)}\n")
    else:
        writer.bind("build" if "build" not in _names_around(model) else "build_", model)
    target = "build_" if "build_" in writer.bound else "build"
    parts = [LOADER] * bool(writer.files) + writer.lines
    write_text(file := folder / f"{GIVEN}.py", HEADER + "\n\n".join(parts))
    named = model.func if isinstance(model, partial) else model
    return f"{file}:{target}", getattr(named, "__name__", type(named).__name__).strip("<>")


def _names_around(model: object) -> dict[str, Any]:
    return vars(sys.modules.get(getattr(model, "__module__", ""), ModuleType("")))


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple, dict):
        items: Any = [*value.items()] if isinstance(value, dict) else value
        return len(items) <= 1000 and all(map(_is_plain, items))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and value - value == 0)


def _is_importable(module: str) -> bool:
    """By a fresh process with this one's path."""
    top = module.partition(".")[0]
    if top in ("__main__", GIVEN) or module not in sys.modules or top not in sys.modules:
        return False
    known = (top in sys.stdlib_module_names, "-packages" in str(getattr(sys.modules[top], "__file__", "")))
    return top == "mnistlab" or any(known) or PathFinder.find_spec(top) is not None


def _can_import(thing: Any) -> bool:
    with suppress(AttributeError, ImportError, ValueError, TypeError):
        home = thing.__module__
        return _is_importable(home) and pkgutil.resolve_name(f"{home}:{thing.__qualname__}") is thing
    return False


def _functions_of(thing: type | FunctionType) -> Iterator[tuple[str, FunctionType]]:
    """Itself or its methods, below any decorators, each with the path that leads to it."""
    for name, value in vars(thing).items() if isinstance(thing, type) else [("", thing)]:
        inner = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
        if isinstance(
            inner := inspect.unwrap(inner) if isinstance(inner, FunctionType) else inner, FunctionType
        ):
            yield name, inner


def _holds(node: Definition, code: CodeType) -> bool:
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    if isinstance(node, ast.Lambda):  # a line may have several
        spans = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        body = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        return first == code.co_firstlineno and all(body[0] <= span <= body[1] for span in spans)
    return first <= code.co_firstlineno <= (node.end_lineno or first)


def _definition(thing: type | FunctionType) -> tuple[Definition, str]:
    """Its statement, and the file that has it. A notebook keeps each cell as a file in `linecache`."""
    codes = [each.__code__ for _, each in _functions_of(thing)]
    own = [
        code for code in codes if not isinstance(thing, type) or thing.__name__ in code.co_qualname.split(".")
    ]
    name = own[0].co_name if own and not isinstance(thing, type) else thing.__name__
    anywhere = [str(_names_around(thing).get("__file__")), *reversed(list(linecache.cache))]
    for file in [own[0].co_filename] if own else anywhere:
        with suppress(SyntaxError):
            for node in reversed(list(ast.walk(ast.parse("".join(linecache.getlines(file)))))):
                is_named = isinstance(node, Definition) and getattr(node, "name", "<lambda>") == name
                if is_named and isinstance(node, Definition) and (not own or _holds(node, own[0])):
                    return node, file
    raise InputError(
        f"the source of {thing.__qualname__} cannot be found, so no replay could build it\n"
        "Define it in a file or in a notebook's cell"
    )


def _outer_names(source: str) -> list[str]:
    """Those that it takes from the scopes around it."""
    tables, names = [symtable.symtable(f"from __future__ import annotations\n{source}", GIVEN, "exec")], []
    for table in tables:
        tables += table.get_children()
        names += [
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        ]
    return sorted(set(names))


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.lines: list[str] = []
        self.bound: dict[str, object] = {}
        self.files = 0
        self._folder, self._defined = folder, dict[object, str]()

    def bind(self, name: str, value: Any) -> None:
        if name in self.bound:
            if self.bound[name] is not value and not (_is_plain(value) and self.bound[name] == value):
                raise InputError(
                    f"the model uses two different things called {name}\n"
                    "If its cell was run again, build the model again too. Otherwise rename one"
                )
            return
        is_code = isinstance(value, type | FunctionType) and not _can_import(value)
        if is_code and value.__name__ == name:
            self._define(value)
            return
        self.bound[name] = value
        if isinstance(value, ModuleType) and _is_importable(value.__name__):
            self.lines.append(f"import {value.__name__}{f' as {name}' * (name != value.__name__)}\n")
        elif _can_import(value) and "." not in value.__qualname__:
            self.lines.append(f"from {value.__module__} import {value.__name__} as {name}\n")
        else:
            self.lines.append(f"{name} = {self.expression(value, name)}\n")

    def expression(self, value: Any, name: str) -> str:
        if _is_plain(value):
            return repr(value)
        if isinstance(value, type | FunctionType) and not _can_import(value):
            return self._define(value)
        writer, self.files = self, self.files + 1

        class Pickler(pickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                if not isinstance(each, type | FunctionType) or not isinstance(each.__module__, str):
                    return NotImplemented
                if _can_import(each) or each.__module__ == "builtins":
                    writer._require(each.__module__)
                    return NotImplemented
                return pkgutil.resolve_name, (f"{GIVEN}:{writer._define(each)}",)

        number = self.files
        try:
            pickling = SimpleNamespace(Pickler=Pickler, __name__="pickle")
            torch.save(value, self._folder / f"{GIVEN}.{number}.pt", pickle_module=pickling)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"{name} cannot be stored for a replay: {error}\n{ADVICE}") from None
        return f'_stored("{number}")'

    def _require(self, module: str) -> None:
        """So that the run saves that module, or records its library's version."""
        line = f"import {module}\n"
        if (
            module.partition(".")[0] not in ("torch", "numpy", *sys.stdlib_module_names)
            and line not in self.lines
        ):
            self.lines.insert(0, line)

    def _define(self, thing: type | FunctionType) -> str:
        """Gives its name in the file."""
        if thing in self._defined:
            return self._defined[thing]
        node, file = _definition(thing)
        name = getattr(node, "name", None) or f"_lambda_{len(self._defined)}"
        if self.bound.setdefault(name, thing) is not thing:
            self.bind(name, thing)  # which refuses
        self._defined[thing] = name
        source = f"{name} = {ast.unparse(node)}" if isinstance(node, ast.Lambda) else ast.unparse(node)
        functions = list(_functions_of(thing))
        scope = dict(_names_around(thing))
        for _, each in [pair for pair in functions if pair[1].__code__.co_filename == file]:
            with suppress(ValueError):  # a variable that is not set yet
                cells = (cell.cell_contents for cell in each.__closure__ or ())
                scope |= each.__globals__ | dict(zip(each.__code__.co_freevars, cells, strict=True))
        scope |= {
            each.__name__: each for each in getattr(thing, "__bases__", ()) if each.__name__ not in scope
        }
        for outer in _outer_names(source):
            if outer in scope and outer != name:
                self.bind(outer, scope[outer])
        self.lines.append(f"{source}\n")
        self._bring_up_to_date(thing, name, node, file)
        return name

    def _bring_up_to_date(self, thing: type | FunctionType, name: str, node: Definition, file: str) -> None:
        """Cells run in any order: a default may have changed since, or a method been replaced."""
        changes: dict[str, object] = {}
        for attribute, function in _functions_of(thing):
            path = f"{name}.{attribute}".removesuffix(".")
            is_bare = (vars(thing)[attribute] if attribute else thing) is function
            if function.__code__.co_filename != file or not _holds(node, function.__code__):
                changes |= {path: function} if is_bare and function.__code__.co_filename != "<string>" else {}
            elif is_bare:
                defaults = {kind: getattr(function, kind) for kind in ("__defaults__", "__kwdefaults__")}
                changes |= {f"{path}.{kind}": value for kind, value in defaults.items() if value}
        for attribute, value in vars(thing).items() if isinstance(thing, type) else ():
            if not attribute.startswith("_") and _is_plain(value):
                changes[f"{name}.{attribute}"] = value
        if lines := [f"{path} = {self.expression(value, path)}\n" for path, value in changes.items()]:
            self.lines.append("".join(lines))
