"""A table of named things that the built-in modules and users' plugins fill alike."""

import importlib
import pkgutil
import re
from typing import Generic, TypeVar

from fastmcl.errors import UserError

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, noun: str, *packages: str) -> None:
        """Importing the modules of `packages` registers the built-in entries."""
        self._noun, self._packages, self._is_filled = noun, packages, False
        self._entries: dict[str, T] = {}
        self.built_in: set[str] = set()

    def add(self, name: str, entry: T, module: str) -> None:
        """`module` is where the entry is defined. A user's entry may be replaced, as by a notebook's cell."""
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise UserError(f"a {self._noun}'s name is made of letters, digits, dots and dashes; got {name!r}")
        if any(module.startswith(f"{package}.") for package in self._packages):
            self.built_in.add(name)
        elif name in self.entries() and name in self.built_in:
            raise UserError(f"{name!r} is a built-in {self._noun}; choose another name")
        self._entries[name] = entry

    def entries(self) -> dict[str, T]:
        if not self._is_filled:
            for package in self._packages:
                for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
                    importlib.import_module(f"{package}.{module.name}")
            self._is_filled = True
        return self._entries

    def get(self, name: str, setting: str) -> T:
        if name not in self.entries():
            known = ", ".join(sorted(self._entries))
            raise UserError(
                f"{setting} is {name!r}, and no {self._noun} has that name: there are {known}. "
                "If it is your own, give --plugin FILE_OR_MODULE, or in Python register it first"
            )
        return self._entries[name]
