"""Import a user's file in isolation, so that its imports resolve in its own repository."""

import builtins
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from amcbench.models.user.errors import DEVICE_HINT, get_error_location, is_device_error
from amcbench.models.user.keras_network import prefer_torch_backend
from amcbench.plugin.reference import ComponentReference
from amcbench.utils.code_hash import is_library_module
from amcbench.utils.errors import InputError, format_error, suggest_name
from amcbench.utils.random_state import preserve_random_state, set_seed
from amcbench.utils.user_files import is_library_file

_MAX_PARENT_LEVELS = 3
# Cache of the library modules: classifying thousands of them at every swap is too slow.
_library_modules: dict[str, ModuleType] = {}


def load_reference(
    reference: ComponentReference, option: str, *accepted_types: type
) -> tuple[Any, "UserFile"]:
    """Import `reference.file`, and return the named callable or instance of `accepted_types`."""
    file, name = reference.file, reference.name
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Check the path given to {option}.")
    user_file = UserFile(path)
    target = getattr(user_file.module, name, None)
    if callable(target) or isinstance(target, accepted_types):
        return target, user_file
    defined_names = [
        key
        for key, value in vars(user_file.module).items()
        if isinstance(value, accepted_types)
        or getattr(value, "__module__", None) == user_file.module.__name__
    ]
    problem = f"{file} defines no '{name}'." if name else f"Name what to use: {file}:NAME."
    raise InputError(f"{problem} {suggest_name(name, defined_names)}")


class UserFile:
    """A freshly executed file. Its modules are in `sys.modules` only within `activate_imports`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        packages = list(
            takewhile(lambda directory: (directory / "__init__.py").is_file(), path.parents)
        )
        source = path.read_bytes()
        if not packages and re.search(rb"^\s*from \.", source, re.MULTILINE):
            packages = [path.parent]  # a package needs no __init__.py
        self.source_directories = list(dict.fromkeys([path.parent, path.parents[len(packages)]]))
        self.module = ModuleType(f"amcbench_user_model_{path.stem}")
        self.module.__file__ = str(path)
        self.module.__package__ = ".".join(directory.name for directory in reversed(packages))
        self.modules = {self.module.__name__: self.module}
        self._roots = [
            *self.source_directories,
            *_iter_repository_parents(self.source_directories[-1]),
            Path.cwd(),
        ]
        self._outer_path = list(sys.path)
        self._search_path = [*map(str, self.source_directories), *sys.path, str(Path.cwd())]
        self._is_active = False
        self._builtins = vars(builtins) | {"__import__": self._import_module}
        vars(self.module)["__builtins__"] = self._builtins
        invalidate_caches()
        self._execute_source(source)

    def _execute_source(self, source: bytes) -> None:
        # Hide amcbench's sys.argv from a script that parses arguments at import time.
        arguments, sys.argv = sys.argv, [str(self.path)]
        try:
            with self.activate_imports(), use_fixed_seed(), redirect_stdout(sys.stderr):
                exec(compile(source, self.path, "exec", dont_inherit=True), vars(self.module))
        except (Exception, SystemExit) as error:
            location = f"{location}," if (location := get_error_location(error)) else self.path.name
            problem = f"{location} fails to import: {format_error(error)}{_get_import_hint(error)}"
            raise InputError(problem) from error
        finally:
            sys.argv = arguments

    @contextmanager
    def activate_imports(self) -> Iterator[None]:
        """Replace the non-library modules in `sys.modules` with this file's, until exit."""
        if self._is_active:
            yield
            return
        outer_modules, outer_path, self._is_active = _pop_user_modules(), sys.path, True
        sys.modules.update(self.modules)
        sys.path = self._search_path
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._search_path, sys.path, self._is_active = sys.path, outer_path, False
            self.modules = _pop_user_modules()
            sys.modules.update(outer_modules)

    def _import_module(self, name: str, *args: Any, **kwargs: Any) -> ModuleType:
        """Implement `__import__` for the file, including deferred imports inside `forward`."""
        if name.partition(".")[0] in ("keras", "tensorflow"):
            prefer_torch_backend()
        is_relative = any(args[3:]) or kwargs.get("level")
        if (
            not is_relative
            and name not in self.modules
            and name in sys.modules
            and is_library_module(name)
        ):
            return builtins.__import__(name, *args, **kwargs)
        with self.activate_imports():
            return builtins.__import__(name, *args, **kwargs)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module in the libraries, the file's `sys.path` additions, then `_roots`."""
        spec = PathFinder.find_spec(name, path)
        origin = spec.origin if spec else None
        if origin and is_library_file(origin):
            return spec
        initial_path = [*self._outer_path, *map(str, self._roots)]
        added_entries = tuple(
            str(Path(entry).absolute()) for entry in sys.path if entry not in initial_path
        )
        if path is None and not (origin and str(Path(origin).absolute()).startswith(added_entries)):
            specs = (PathFinder.find_spec(name, [str(root)]) for root in self._roots)
            spec = next(filter(None, specs), spec)
        if spec and not spec.origin:  # freeze a namespace package's dynamic search path
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(name, spec.origin, self._builtins)
        return spec


def _get_import_hint(error: BaseException) -> str:
    missing_module = (error.name or "") if isinstance(error, ImportError) else ""
    if isinstance(error, SystemExit):
        return '. Put what runs as a script under `if __name__ == "__main__":`.'
    if is_device_error(error):
        return f". {DEVICE_HINT}"
    if missing_module == "keras" and isinstance(error, ModuleNotFoundError):
        return ". Install it with `pip install 'amcbench[keras]'`."
    if missing_module.startswith(("tensorflow", "keras")):
        return (
            ". Models run on Keras 3 with its torch backend: write keras for tensorflow.keras, "
            "keras.ops for tf, and LSTM or GRU for their CuDNN forms, all from keras.layers."
        )
    return ""


class _UncachedLoader(SourceFileLoader):
    """Bypasses the bytecode cache, whose one-second timestamps can miss an edit."""

    def __init__(self, name: str, path: str, module_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = module_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


def _iter_repository_parents(directory: Path) -> Iterator[Path]:
    for parent in list(directory.parents)[:_MAX_PARENT_LEVELS]:
        if (directory / ".git").exists():
            return
        yield (directory := parent)


def _pop_user_modules() -> dict[str, ModuleType]:
    def is_user_module(name: str) -> bool:
        is_shared = name.startswith(("__", "amcbench")) and not name.startswith("amcbench_user_")
        return (
            not is_shared
            and not is_library_module(name)
            and not is_library_module(name.partition(".")[0])
        )

    unclassified = {
        name: module
        for name, module in sys.modules.copy().items()
        if _library_modules.get(name) is not module
    }
    user_modules = {
        name: module for name, module in unclassified.items() if module and is_user_module(name)
    }
    _library_modules.update(
        (name, unclassified[name]) for name in unclassified.keys() - user_modules
    )
    return {name: sys.modules.pop(name) for name in user_modules}


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed the Python, NumPy and torch RNGs with 0. On exit, restore their states."""
    with preserve_random_state():
        set_seed(0)
        yield
