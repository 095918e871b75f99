"""Content hashes: the keys of cached stages and decoded data.

Functions and classes are hashed with their bound values (closure, defaults, `self`), and by origin:

- kd_jax: the qualified name and the entries in `code_versions`; never source, bytecode or line numbers.
- Installed packages: the qualified name and the distribution's version.
- The user's code: bytecode, the globals that it reads, and the source of every local module that it imports.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.metadata
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from kd_jax.code_versions import get_code_versions
from kd_jax.local_modules import hash_imported_modules, hash_local_modules, is_local_path

_SCALAR_TYPES = (type(None), str, bytes, int, float, complex, PurePath, np.dtype)


def compute_fingerprint(*values: Any) -> str:
    """Returns a hash of `values`, as 20 hexadecimal digits, that is the same in every process.

    Args:
        *values: Scalars, arrays, containers, dataclasses, functions, classes or other objects, nested to any depth.
            An object that is too large to read provides a string attribute `digest` instead.
    """
    return _Hasher().compute_digest(values)[:20]


class _Hasher:
    """The state of one traversal. Its `_iterate_*` methods yield strings and buffers to hash."""

    def __init__(self) -> None:
        self._ancestor_ids: list[int] = []
        self._code_digests: dict[Any, str] = {}
        self._source_digests: dict[int, list[tuple[str, str]]] = {}

    def compute_digest(self, value: Any) -> str:
        if id(value) in self._ancestor_ids:
            return f"cycle {self._ancestor_ids[::-1].index(id(value))}"
        is_code = inspect.isclass(value) or inspect.isfunction(value)
        if is_code and (id(value), value) in self._code_digests:
            return self._code_digests[id(value), value]
        digest = hashlib.sha256()
        self._ancestor_ids.append(id(value))
        for hash_input in self._iterate_hash_inputs(value):
            digest.update(hash_input.encode(errors="surrogatepass") if isinstance(hash_input, str) else hash_input)
            digest.update(b"\0")
        self._ancestor_ids.pop()
        if is_code:  # `jnp.float32 == np.float32`, so the key includes the identity.
            self._code_digests[id(value), value] = digest.hexdigest()
        return digest.hexdigest()

    def _hash_values(self, *values: Any) -> Iterator[str]:
        return map(self.compute_digest, values)

    def _iterate_hash_inputs(self, value: Any) -> Iterator[Any]:
        if isinstance(value, enum.Enum):
            yield from self._hash_values(type(value), value.name, value.value)
        elif isinstance(value, _SCALAR_TYPES):
            yield repr(value)
        elif isinstance(value, functools.partial):
            yield from self._hash_values(value.func, value.args, value.keywords)
        elif inspect.isclass(value):
            yield from self._iterate_class_inputs(value)
        elif inspect.isfunction(value):
            yield from self._iterate_function_inputs(value)
        elif inspect.ismethod(value):
            yield from self._hash_values(value.__func__, value.__self__)
        elif inspect.iscode(value):
            yield from (value.co_code, value.co_exceptiontable)
            yield from self._hash_values(value.co_names, value.co_varnames, value.co_consts)
        elif inspect.ismodule(value):
            yield repr(
                self._hash_sources(vars(value)) if _is_user_code(vars(value)) else _format_identifier(value.__name__)
            )
        elif isinstance(getattr(value, "digest", None), str):
            yield value.digest
        elif hasattr(value, "__array__"):
            array = np.ascontiguousarray(value)
            yield from (f"{array.dtype}{np.shape(value)}", array.reshape(-1).view(np.uint8))
        elif isinstance(value, Mapping):
            yield from (
                "mapping",
                *sorted("".join(self._hash_values(*key_value_pair)) for key_value_pair in value.items()),
            )
        elif isinstance(value, set | frozenset):
            yield from ("set", *sorted(self._hash_values(*value)))
        elif isinstance(value, tuple | list):
            yield "sequence" if type(value) in (tuple, list) else self.compute_digest(type(value))
            yield from self._hash_values(*value)
        elif dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
            yield from self._hash_values(type(value), fields)
        # The state of a wrapper, such as `jax.jit` or `functools.cache`, is not an input.
        elif hasattr(value, "__wrapped__"):
            yield self.compute_digest(value.__wrapped__)
        elif inspect.isroutine(value) and hasattr(value, "__qualname__"):  # A function that is implemented in C.
            yield _format_identifier(getattr(value, "__module__", None) or "builtins", value.__qualname__)
            yield self.compute_digest(getattr(value, "__self__", None))
        else:
            yield from self._hash_values(type(value), _get_object_state(value))

    def _iterate_class_inputs(self, cls: type) -> Iterator[str]:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        # `exec` without `__name__` assigns a class to `builtins`.
        is_from_exec = cls.__module__ == "builtins" and "__firstlineno__" in vars(cls)
        if is_from_exec or _is_user_code(namespace):
            yield from (cls.__qualname__, repr(self._hash_sources(namespace)))
            for member_name, member in vars(cls).items():
                yield from self._iterate_member_inputs(cls, member_name, member)
        else:
            yield _format_identifier(cls.__module__, cls.__qualname__)
        yield from self._hash_values(*cls.__bases__)

    def _iterate_member_inputs(self, cls: type, member_name: str, member: Any) -> Iterator[str]:
        """Hashes a method or constant of a user's class, and skips members that `dataclass` or Flax generated."""
        member = member.fget if isinstance(member, property) else member
        method = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
        if inspect.isfunction(method):
            if method.__code__.co_qualname.startswith(cls.__qualname__) and "__annotate" not in member_name:
                closure = {
                    key: closure_value
                    for key, closure_value in _read_closure(method).items()
                    if _is_constant(closure_value)
                }
                yield from self._hash_values(member_name, closure, method.__defaults__, method.__kwdefaults__)
                yield from self._iterate_user_code_inputs(method)
        elif not member_name.startswith("_") and _is_constant(member):
            yield from self._hash_values(member_name, member)

    def _iterate_function_inputs(self, function: FunctionType) -> Iterator[str]:
        # `functools.wraps` overwrites `__module__` and `__qualname__`, but not `__code__` or `__globals__`.
        code, namespace = function.__code__, function.__globals__
        if _is_user_code(namespace):
            yield from self._iterate_user_code_inputs(function)
        else:
            yield _format_identifier(namespace["__name__"], code.co_qualname)
            yield str(_get_definition_index(namespace["__name__"], code))
        yield from self._hash_values(_read_closure(function), function.__defaults__, function.__kwdefaults__)

    def _iterate_user_code_inputs(self, function: FunctionType) -> Iterator[str]:
        code, namespace = function.__code__, function.__globals__
        instructions = [
            instruction
            for nested_code in _iterate_code_objects(code)
            for instruction in dis.get_instructions(nested_code)
        ]
        # A global that the function assigns is its own state, such as a call counter, and not an input.
        global_names = {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}
        global_names -= {instruction.argval for instruction in instructions if instruction.opname == "STORE_GLOBAL"}
        global_values = {global_name: namespace[global_name] for global_name in sorted(global_names & namespace.keys())}
        # A file's source determines its other globals. A notebook has no source, so its containers are hashed too.
        has_source = "__file__" in namespace
        global_values = {
            global_name: global_value
            for global_name, global_value in global_values.items()
            if _is_constant(global_value) or (not has_source and _is_data(global_value))
        }
        yield from (code.co_qualname, repr(self._hash_sources(namespace)), *self._hash_values(code, global_values))
        if not has_source:
            yield from (repr(hash_imported_modules(module_name)) for module_name in _list_imported_names(instructions))

    def _hash_sources(self, namespace: Mapping[str, Any]) -> list[tuple[str, str]]:
        if "__file__" not in namespace:
            return []
        if id(namespace) not in self._source_digests:
            self._source_digests[id(namespace)] = hash_local_modules(namespace)
        return self._source_digests[id(namespace)]


def _is_user_code(namespace: Mapping[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "kd_jax":
        return False
    source_path = namespace.get("__file__")
    return is_local_path(source_path) if source_path else package not in sys.stdlib_module_names


def _is_constant(value: Any) -> bool:
    """Returns whether `value` is code or immutable data, so that calling a function cannot change its hash."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    return is_code or isinstance(value, _SCALAR_TYPES)


def _is_data(value: Any) -> bool:
    is_container = isinstance(value, tuple | list | set | Mapping | functools.partial)
    return is_container or hasattr(value, "__array__") or dataclasses.is_dataclass(value)


def _get_object_state(value: Any) -> Any:
    """Returns the attributes and slots of `value`, or else its `repr` unless that is only a memory address."""
    is_stateless = type(value) is object or (hasattr(value, "__dict__") and type(value).__repr__ is object.__repr__)
    return object.__getstate__(value) or (None if is_stateless else repr(value))


def _read_closure(function: FunctionType) -> dict[str, Any]:
    closure_values = {}
    for variable_name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # `cell_contents` raises if the variable is not assigned yet.
            closure_values[variable_name] = cell.cell_contents
    return closure_values


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _iterate_code_objects(constant)


def _list_imported_names(instructions: list[dis.Instruction]) -> Iterator[str]:
    module_name = ""
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME":
            yield (module_name := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module_name}.{instruction.argval}"


def _format_identifier(module_name: str, qualified_name: str = "") -> str:
    """Returns the name and version of an object of kd_jax, of the standard library or of an installed package."""
    dotted_name, package = f"{module_name}.{qualified_name}", module_name.partition(".")[0]
    return (
        f"{dotted_name} {get_code_versions(dotted_name) if package == 'kd_jax' else _get_distribution_version(package)}"
    )


@functools.cache
def _get_distribution_version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return ""
    try:
        return importlib.metadata.version(package)
    # An import name such as `PIL` is not a distribution name. Listing all distributions takes 0.5 s.
    except importlib.metadata.PackageNotFoundError:
        distributions = importlib.metadata.packages_distributions().get(package, ())
        return " ".join(map(importlib.metadata.version, sorted(distributions)))


@functools.cache
def _get_definition_index(module_name: str, code: CodeType) -> int:
    """Distinguishes functions that share a qualified name, such as the lambdas of one scope."""
    if module_name.partition(".")[0] != "kd_jax":
        return code.co_firstlineno  # The distribution's version determines the line number.
    if "<" not in code.co_qualname:
        return 0
    module_code = sys.modules[module_name].__spec__.loader.get_code(module_name)  # type: ignore[union-attr]
    definitions = [
        definition for definition in _iterate_code_objects(module_code) if definition.co_qualname == code.co_qualname
    ]
    if len(definitions) < 2:
        return 0
    # A function is missing only if its file was edited after the import.
    return definitions.index(code) if code in definitions else -code.co_firstlineno
