"""The Numba dispatchers behind a kernel: one for calls from Python, and one for calls from other kernels.

This is the only module that uses Numba's internal interfaces.
"""

import contextlib
import logging
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize, types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys

from meltline_core.heartbeat import disable_hang_detection
from meltline_core.jit import cache, notice
from meltline_core.jit.fingerprint import compute_fingerprint

_logger = logging.getLogger(__name__)

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
_COMPILATION_TIMEOUT_S = 600.0
_FINGERPRINT_DIGIT_COUNT = 32

type ArgumentTypes = tuple[Any, ...]


def initialise_runtime() -> None:
    """Prepare Numba to run cached machine code. Its compiler, which takes as long again to load, is not needed."""
    rtsys.initialize(cpu_target.target_context)


class CalleeDispatcher(CPUDispatcher):  # type: ignore[misc]
    """Compiles a kernel into the kernels that call it. It needs neither a wrapper for Python nor a cache entry."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, targetoptions=_OPTIONS | {"no_cpython_wrapper": True})

    def get_call_template(self, args: ArgumentTypes, kws: dict[str, Any]) -> Any:
        """Type a call without its constants' values, each of which would otherwise be compiled separately."""
        keyword_types = {name: types.unliteral(keyword_type) for name, keyword_type in kws.items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), keyword_types)


class EntryDispatcher(CPUDispatcher):  # type: ignore[misc]
    """Loads a kernel from the cache, or compiles and stores it, when Python first calls it with some argument types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, targetoptions=dict(_OPTIONS))

    def compile(self, sig: ArgumentTypes) -> Any:
        """Return the entry point for the argument types `sig`. Numba calls this if it has none."""
        with global_compiler_lock:
            if sig not in self.overloads:
                entry_name = self._compute_entry_name(sig)
                if not self._load_entry(entry_name):
                    self._compile_entry(entry_name, sig)
            return self.overloads[sig].entry_point

    def _compute_entry_name(self, argument_types: ArgumentTypes) -> str:
        processor = self.targetctx.codegen().magic_tuple()
        context = (_VERSIONS, _OPTIONS, numba.config.BOUNDSCHECK, processor, list(map(_describe_type, argument_types)))
        fingerprint = compute_fingerprint(self.py_func, context)
        return f"{self.py_func.__name__}-{fingerprint[:_FINGERPRINT_DIGIT_COUNT]}.kernel"

    def _load_entry(self, entry_name: str) -> bool:
        """Add the overload that is stored as `entry_name`, and return whether there is one."""
        payload = cache.read_entry(entry_name)
        if payload is None:
            return False
        initialise_runtime()
        result = CompileResult._rebuild(self.targetctx, *pickle.loads(payload))
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        self.add_overload(result)
        return True

    def _compile_entry(self, entry_name: str, argument_types: ArgumentTypes) -> None:
        """Compile and store an overload, or load it if another process was already compiling it."""
        directory = cache.find_writable_directory()
        notice.log_compilation(directory)
        lock = cache.lock_entry(directory, entry_name) if directory else contextlib.nullcontext()
        with disable_hang_detection(_COMPILATION_TIMEOUT_S), lock:
            if self._load_entry(entry_name):
                return
            start_s = time.thread_time()
            super().compile(argument_types)
            _logger.debug(
                "compiled %s%s in %.1f s", self.py_func.__name__, argument_types, time.thread_time() - start_s
            )
            result = self.overloads[argument_types]
            # Code with dynamic globals, such as an array above 1 MB, has addresses that are valid only in this process.
            if directory and not result.library.has_dynamic_globals:
                try:
                    cache.write_entry(directory, entry_name, _serialise_result(result))
                except OSError as error:
                    notice.log_write_failure(directory, error)


def _serialise_result(result: Any) -> bytes:
    """Return the pickled arguments of `CompileResult._rebuild`, without the callees' environments that are empty.

    Loading an environment imports its module, which for some of Numba's own functions imports much of SciPy.
    """
    *fields, environments = result._reduce()
    return bytes(serialize.dumps((*fields, [environment for environment in environments if environment.consts])))


def _describe_type(numba_type: Any) -> object:
    """Return the name of `numba_type`, with what that omits of a named tuple: its module and its field order."""
    if isinstance(numba_type, types.BaseNamedTuple):
        element_descriptions = list(map(_describe_type, numba_type))
        return (repr(numba_type.instance_class), numba_type.fields, element_descriptions)
    if isinstance(numba_type, types.BaseTuple):
        return list(map(_describe_type, numba_type))
    return str(numba_type)
