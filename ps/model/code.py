"""Digests of the user's code, by which a rerun can tell that it has been edited."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ps.state.run import CODE
from ps.torch_internals import forward_hooks

# Bytecode differs between versions of Python, and so is compared only within one.
_KEY = f"{CODE} under Python {sys.version_info.major}.{sys.version_info.minor}"

_UNREAD = ("torch", "ps", "spark_jobs", "builtins")  # packages whose code goes by its name alone
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def describe_code(model: nn.Module, functions: Mapping[str, object]) -> dict[str, str]:
    """An entry for a run's identity. Each layer and function has its kind there, and a digest."""
    parts = {
        f"the layer {path}" if path else "the model": layer for path, layer in model.named_modules()
    }
    reader = _Reader()
    found = {
        title: f"{type(part).__name__} {reader.digest(part)}"
        for title, part in (parts | {f"the {name}": f for name, f in functions.items()}).items()
    }
    return {_KEY: json.dumps(found)}


def find_edit(old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
    """The first difference between the code of two identities, in words."""
    if _KEY not in old or _KEY not in new:
        return None
    stored, given = json.loads(old[_KEY]), json.loads(new[_KEY])
    for title in {**given, **stored}:
        if stored.get(title) != given.get(title):
            was, now = (each.get(title, "nothing").split()[0] for each in (stored, given))
            how = "has other code or settings" if was == now else f"was {was}, and is now {now}"
            return f"{title} {how}"
    return None


class _Reader:
    """Follows a function into the numbers that it names, and the functions of its own package."""

    def __init__(self) -> None:
        self._known: dict[object, str] = {}  # of classes and functions

    def digest(self, part: object) -> str:
        text = " ".join(self._of_layer(part)) if isinstance(part, nn.Module) else self._text(part)
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()

    def _of_layer(self, layer: nn.Module) -> Iterator[str]:
        yield self._text(type(layer))
        for name, value in sorted(vars(layer).items()):
            if name not in _OF_EVERY_MODULE and not name.startswith("_"):
                yield self._text(value)
        yield from map(self._text, forward_hooks(layer))

    def _text(self, value: Any) -> str:
        if isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, tuple):
            return f"({' '.join(map(self._text, value))})"
        if isinstance(value, frozenset):
            return " ".join(sorted(map(self._text, value)))
        if isinstance(value, CodeType):
            return value.co_code.hex() + self._text((value.co_names, value.co_consts))
        if isinstance(value, partial):
            return self._text((value.func, value.args, tuple(value.keywords.items())))
        if isinstance(value, MethodType):
            return self._text(value.__func__)
        if isinstance(value, type | FunctionType):
            if value not in self._known:
                self._known[value] = value.__name__  # for one that refers to itself
                if _package(value) not in _UNREAD:
                    self._known[value] = self._text(tuple(self._parts(value)))
            return self._known[value]
        if inspect.isbuiltin(value):
            return value.__name__
        return self._text(type(value)) if callable(value) else ""

    def _parts(self, value: type | FunctionType) -> Iterator[object]:
        if isinstance(value, type):
            yield from value.__bases__
            methods = (item for name, item in vars(value).items() if name != "__init__")
            yield from (item for item in methods if isinstance(item, FunctionType))
            return
        yield value.__code__, value.__defaults__
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that has yet to be set
                named.append(cell.cell_contents)
        for each in named:
            own = isinstance(each, FunctionType) and _package(each) in (_package(value), "torch")
            if own or isinstance(each, int | float):
                yield each


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]
