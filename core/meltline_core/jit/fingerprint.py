"""Hashes a kernel together with every kernel and constant that it uses, from any module.

Numba freezes all of those into the machine code, but its own cache checks only the file that defines the kernel.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import EnumType
from types import CodeType, FunctionType, ModuleType

import numpy as np

_LIBRARY_NAMES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}
"""The packages whose members are identified by name, because the caller's `context` has their versions."""


def compute_fingerprint(function: Callable[..., object], context: object) -> str:
    """Return a digest of the bytecode of `function`, of all values that it references, and of `repr(context)`."""
    digest = hashlib.sha256(repr(context).encode())
    for text in _describe_value(function, (), set()):
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()


def _describe_value(value: object, names: tuple[str, ...], visited: set[object]) -> Iterator[str]:
    """Yield texts that determine `value`. Of a module or a class, only the attributes in `names` can be in use."""
    if isinstance(value, np.ndarray):
        yield f"{value.dtype!r} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, np.generic):
        yield f"{value.dtype!r} {value.tobytes().hex()}"
    elif isinstance(value, tuple):
        yield f"tuple {len(value)} {getattr(value, '_fields', ())}"
        for element in value:
            yield from _describe_value(element, names, visited)
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_exceptiontable.hex()} {value.co_names} {value.co_varnames}"
        yield from _describe_value(value.co_consts, names, visited)
    elif isinstance(value, ModuleType):
        yield from _describe_definition(value, value.__name__, names, visited)
    elif callable(value):
        definition = inspect.unwrap(value)
        module_name = getattr(definition, "__module__", None) or type(definition).__module__
        yield from _describe_definition(definition, module_name, names, visited)
    else:
        yield repr(value)


def _describe_definition(
    definition: object, module_name: str, names: tuple[str, ...], visited: set[object]
) -> Iterator[str]:
    """Describe a module, a class or a function."""
    yield f"{module_name} {getattr(definition, '__name__', '')}"
    if module_name.partition(".")[0] in _LIBRARY_NAMES or (definition, names) in visited:
        return
    visited.add((definition, names))
    if isinstance(definition, FunctionType):
        yield from _describe_function(definition, visited)
    elif isinstance(definition, EnumType):
        yield repr(definition.__members__)
    elif isinstance(definition, type) and issubclass(definition, tuple):
        yield repr((getattr(definition, "_fields", ()), getattr(definition, "_field_defaults", {})))
    else:
        yield from _describe_members(vars(definition), names, visited)


def _describe_function(function: FunctionType, visited: set[object]) -> Iterator[str]:
    names = _list_referenced_names(function.__code__)
    closure_values = tuple(cell.cell_contents for cell in function.__closure__ or ())
    keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
    yield from _describe_value(
        (function.__code__, function.__defaults__, keyword_defaults, closure_values), names, visited
    )
    yield from _describe_members(function.__globals__, names, visited)


def _describe_members(namespace: Mapping[str, object], names: tuple[str, ...], visited: set[object]) -> Iterator[str]:
    for name in names:
        if name in namespace:
            yield name
            yield from _describe_value(namespace[name], names, visited)


def _list_referenced_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals and attributes that `code` and its nested functions read."""
    names = code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _list_referenced_names(constant)
    return names
