"""The decorator that compiles a loop over arrays with Numba, at its first call, and caches the machine code on disk.

Importing this package does not import Numba, so a process that calls no kernel does not pay for it.
"""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, cast


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a kernel, which Python and other kernels can call.

    A kernel releases the GIL and divides by zero as NumPy does. Fast-math is off, so results do not depend on the CPU.
    It takes numbers, arrays and tuples of those, and is compiled once for each combination of argument types.
    """
    return cast(Function, _Kernel(function))


def load_kernel_runtime() -> None:
    """Import and initialise Numba, which otherwise delays the first call of a kernel."""
    from meltline_core.jit.dispatchers import initialise_runtime

    initialise_runtime()


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._entry_dispatcher(*arguments, **keywords)

    @property
    def _numba_type_(self) -> object:
        """Numba reads this attribute when it compiles another kernel that calls this one."""
        return self._callee_dispatcher._numba_type_

    @cached_property
    def _entry_dispatcher(self) -> Any:
        from meltline_core.jit.dispatchers import EntryDispatcher

        return EntryDispatcher(self._function)

    @cached_property
    def _callee_dispatcher(self) -> Any:
        from meltline_core.jit.dispatchers import CalleeDispatcher

        return CalleeDispatcher(self._function)
