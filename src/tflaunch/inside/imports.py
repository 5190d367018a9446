"""Running code when the user's program imports a module, without importing it any sooner."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHooks:
    """A finder that watches for modules by name. A hook is called with its arguments and then the module.

    It runs at once if the module is already imported. Asking twice for a hook that has not run yet runs it once.
    """

    def __init__(self) -> None:
        self._around: dict[str, dict[tuple[Any, ...], None]] = {}
        self._after: dict[str, dict[tuple[Any, ...], None]] = {}
        self._importing: set[str] = set()

    def around(self, name: str, hook: Callable[..., contextlib.AbstractContextManager[None]], *args: object) -> None:
        """Enter the context that `hook` returns while the module's code runs."""
        if module := sys.modules.get(name):
            with hook(*args, module):
                return
        self._watch(self._around, name, (hook, *args))

    def after(self, name: str, hook: Callable[..., object], *args: object) -> None:
        """Call `hook` once the module's code has run to its end."""
        if name not in self._importing and (module := sys.modules.get(name)):
            hook(*args, module)
        else:
            self._watch(self._after, name, (hook, *args))

    def _watch(self, hooks: dict[str, dict[tuple[Any, ...], None]], name: str, call: tuple[object, ...]) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        hooks.setdefault(name, {})[call] = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._around and name not in self._after:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run(self, name: str, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        with contextlib.ExitStack() as stack:
            for hook, *args in self._around.get(name, {}):
                stack.enter_context(hook(*args, module))
            self._importing.add(name)
            stack.callback(self._importing.discard, name)
            execute(module)
        for hook, *args in list(self._after.get(name, {})):
            hook(*args, module)
        # Only now, so that an import that failed is watched when it is tried again.
        self._around.pop(name, None)
        self._after.pop(name, None)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, hooks: ImportHooks) -> None:
        self._loader = loader
        self._hooks = hooks

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._hooks.run(module.__spec__.name, module, self._loader.exec_module)
        except BaseException as error:
            hide_own_frames(error)
            raise


def hide_own_frames(error: BaseException) -> None:
    """Take tflaunch's wrappers out of a traceback that merely passes through them. Follow it with a bare `raise`."""
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append((entry, entry.tb_frame.f_globals.get("__name__", "").startswith("tflaunch.")))
        entry = entry.tb_next
    if entries[-1][1]:
        return
    following = None
    for entry, is_own in reversed(entries):
        if not is_own:
            entry.tb_next, following = following, entry
    error.__traceback__ = following
