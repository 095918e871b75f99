"""Hashing a user's module together with the local modules that it imports, transitively.

Imports are read from the syntax tree and resolved without executing them, so the hash is the same before and after
a function-level import has run. A local module is one outside kd_jax, the standard library and site-packages.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import os
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_STANDARD_LIBRARY = Path(os.__file__).parent


class _Snapshot(NamedTuple):
    """A file's source, its hash, and the `__spec__` of the module loaded from it (None if it was not loaded)."""

    spec: Any
    source: bytes
    digest: str


_snapshots: dict[Path, _Snapshot] = {}


def is_local_path(path: str | Path) -> bool:
    """Returns whether `path` is outside kd_jax, the standard library and site-packages."""
    path = Path(path)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_installed or path.is_relative_to(_STANDARD_LIBRARY) or path.is_relative_to(Path(__file__).parent))


def hash_local_modules(namespace: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns the sorted (file name, source hash) of a module and of every local module that it depends on.

    Args:
        namespace: The module's globals. Without `__file__`, as in a notebook, the result is empty.
    """
    if not namespace.get("__file__"):
        return []
    entry_file = Path(namespace["__file__"]).absolute()
    namespaces = _index_loaded_modules() | {entry_file: namespace}
    package_depth = len(package.split(".")) if (package := namespace.get("__package__")) else 0
    # `plugins` puts this directory on `sys.path` only while it imports the module.
    import_root = entry_file.parents[min(package_depth, len(entry_file.parents) - 1)]

    digests: dict[Path, str] = {}
    pending_files = [entry_file, *(parent / "__init__.py" for parent in entry_file.parents[:package_depth])]
    while pending_files:
        file = pending_files.pop()
        if file in digests or not (file in _snapshots or file.is_file()) or not is_local_path(file):
            continue
        snapshot = _take_snapshot(file, namespaces.get(file))
        digests[file] = snapshot.digest
        for level, module_name in _parse_imports(snapshot.source) if file.suffix == ".py" else ():
            pending_files += _resolve_import(file, level, module_name, import_root)
        pending_files += _list_referenced_files(namespaces.get(file, {}))
    return sorted((file.name, digest) for file, digest in digests.items())


def hash_imported_modules(module_name: str) -> list[tuple[str, str]]:
    """Returns `hash_local_modules` for each local file that importing `module_name` executes, without importing it."""
    namespaces = _index_loaded_modules()
    files = _resolve_import(Path.cwd(), 0, module_name, Path.cwd())
    return sorted(
        {
            module_hash
            for file in files
            for module_hash in hash_local_modules(namespaces.get(file, {"__file__": str(file)}))
        }
    )


def _index_loaded_modules() -> dict[Path, Mapping[str, Any]]:
    # `object.__getattribute__` does not trigger the import of a lazy module.
    namespaces = [
        object.__getattribute__(module, "__dict__") for module in filter(_is_module, list(sys.modules.values()))
    ]
    files = ((namespace.get("__file__"), namespace) for namespace in namespaces)
    return {
        Path(file).absolute(): namespace
        for file, namespace in files
        if isinstance(file, str) and "site-packages" not in file
    }


def _is_module(value: Any) -> bool:
    return issubclass(type(value), type(sys))


def _take_snapshot(file: Path, namespace: Mapping[str, Any] | None) -> _Snapshot:
    """Hashes the source that this process runs, which differs from the file if that was edited after the import.

    Hashing the edited file would store the old code's result under the new code's key. `importlib.reload` replaces
    `__spec__`, and so takes a new snapshot.
    """
    spec = None if namespace is None else namespace.get("__spec__") or namespace
    previous_snapshot = _snapshots.get(file)
    if previous_snapshot and ((spec is not None and previous_snapshot.spec is spec) or not file.is_file()):
        return previous_snapshot
    source = file.read_bytes()
    digest = hashlib.sha256(source)
    if spec is not None:
        digest.update(_read_outdated_bytecode(file, getattr(spec, "cached", None)))
        if previous_snapshot and previous_snapshot.spec is None and previous_snapshot.source != source:
            # The file was both imported and edited since the previous snapshot, in an unknown order.
            digest.update(previous_snapshot.source)
    _snapshots[file] = _Snapshot(spec, source, digest.hexdigest())
    return _snapshots[file]


def _read_outdated_bytecode(file: Path, bytecode_path: str | None) -> bytes:
    """Returns the .pyc file if its header (PEP 552) shows that `file` was edited after the import, or else b""."""
    if not bytecode_path or not os.path.isfile(bytecode_path):
        return b""
    bytecode, stat_result = Path(bytecode_path).read_bytes(), file.stat()
    flags, modification_time, source_size = struct.unpack("<III", bytecode[4:16])
    is_current = flags or (modification_time, source_size) == (
        int(stat_result.st_mtime) & 0xFFFFFFFF,
        stat_result.st_size,
    )
    return b"" if is_current else bytecode


@functools.lru_cache(1024)
def _parse_imports(source: bytes) -> list[tuple[int, str]]:
    """Returns the (relative level, dotted name) of each import, including `import_module` calls with a literal."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Importing the file reports the error, if it is ever imported.
        return []
    imports = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                imports += [(0, alias.name) for alias in names]
            case ast.ImportFrom(module, names, level):
                imports += [(level, f"{module}.{alias.name}" if module else alias.name) for alias in names]
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(name)), *_],
            ):
                imports.append((len(name) - len(name.lstrip(".")), name.lstrip(".")))
    return imports


def _resolve_import(importing_file: Path, level: int, dotted_name: str, import_root: Path) -> list[Path]:
    """Returns the files that importing `dotted_name` executes. Trailing components that are attributes are ignored."""
    components = dotted_name.split(".")
    if level:
        package_directory = importing_file.parents[min(level, len(importing_file.parents)) - 1]
        return [package_directory / "__init__.py", *_find_module_files([package_directory], components)]
    if components[0] in ("kd_jax", "__main__", ""):
        return []
    if (module := sys.modules.get(components[0])) is not None:
        origin, directories = getattr(module, "__file__", None), getattr(module, "__path__", ())
    elif spec := importlib.util.find_spec(components[0]):  # A top-level name is found without running any code.
        origin, directories = spec.origin if spec.has_location else None, spec.submodule_search_locations or ()
    else:
        return list(_find_module_files([import_root], components))
    local_directories = [Path(directory).absolute() for directory in directories if is_local_path(directory)]
    return [*([Path(origin).absolute()] if origin else []), *_find_module_files(local_directories, components[1:])]


def _find_module_files(directories: Sequence[Path], components: Sequence[str]) -> Iterator[Path]:
    for component in components:
        if component == "*":  # `__all__` may name any submodule.
            yield from (file for directory in directories for file in directory.glob("*.py"))
        candidate_paths = (
            path / relative_path
            for path in directories
            for relative_path in (f"{component}/__init__.py", f"{component}.py")
        )
        yield from filter(Path.is_file, candidate_paths)
        directories = [directory / component for directory in directories if (directory / component).is_dir()]


def _list_referenced_files(namespace: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the files of the modules and functions in `namespace`, which covers imports of computed names."""
    for global_name, global_value in list(namespace.items()):
        # Any code that imports a submodule adds it to its package's globals.
        if _is_module(global_value) and global_value.__name__ != f"{namespace.get('__name__')}.{global_name}":
            file = getattr(global_value, "__file__", None)
        else:
            file = global_value.__globals__.get("__file__") if inspect.isfunction(global_value) else None
        if file:
            yield Path(file).absolute()
