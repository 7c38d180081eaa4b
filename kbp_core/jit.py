"""Numba decorators with the project's defaults: cached on disk, GIL released, compilation logged."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


class _KernelCache(FunctionCache):
    """Loads compiled code without importing Numba's compiler registries, which takes half a second.

    It calls private methods, so setup.cfg bounds Numba's version.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator with the project's defaults and the extra Numba `options`.

    If no cache directory is writable, each process compiles the function again.
    """

    def compile_function(function: Function) -> Function:
        dispatcher = numba.njit(nogil=True, **_OPTIONS, **options)(function)
        with suppress(RuntimeError):  # Numba found no writable cache directory
            dispatcher._cache = _KernelCache(function)
        return cast(Function, dispatcher)

    return compile_function


def helper(function: Function) -> Function:
    """Register a function that only kernels call. Without a Python entry point it compiles twice as fast."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


class _CompilationLogger(event.Listener):
    """Logs one message per process, when the first kernel is compiled, to explain the delay."""

    has_logged = False

    def on_start(self, compilation: event.Event) -> None:
        dispatcher = compilation.data["dispatcher"]
        if not self.has_logged and dispatcher.py_func.__module__.startswith("kbp_core"):
            self.has_logged = True
            logging.getLogger("kbp_core").info(
                "Compiling numerical kernels. %s",
                "Later runs reuse them."
                if dispatcher.stats.cache_path
                else "To reuse them in later runs, set NUMBA_CACHE_DIR to a writable directory.",
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationLogger())
