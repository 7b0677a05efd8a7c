"""Hashes the loaded code of components that declare no version.

A class or function is traversed through every name that it references. Functions are hashed by
their syntax trees and other objects by their values, so comments, formatting and the Python version
do not affect the hash. The encoded values are part of stored run keys, and must not change.
"""

import ast
import dis
import hashlib
import inspect
import linecache
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from amcbench.utils.files import hash_json
from amcbench.utils.user_files import is_library_file

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))
_LIBRARY_PACKAGES = ("amcbench", "torch", "numpy", *sys.builtin_module_names)
_DYNAMIC_GLOBAL_LOOKUPS = {"globals", "eval", "exec"}
_DYNAMIC_ATTRIBUTE_LOOKUPS = {"getattr", "vars", "__dict__"}
_DEVICE_PATTERN = re.compile(r"cpu|mps|cuda(:\d+)?")
# C extensions open files without an audit event, so a string with these suffixes counts as a read.
_INPUT_FILE_PATTERN = re.compile(
    r"[^\0\n]{1,250}\.(json|ya?ml|toml|ini|cfg|np[yz]|pth?|ckpt|safetensors|h5|hdf5|mat|keras)"
)
_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def is_library_module(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    if module_name.partition(".")[0] in _LIBRARY_PACKAGES:
        return True
    if module_name == "__main__" or module is None:
        return False
    attributes = getattr(module, "__dict__", {})
    paths = [attributes["__file__"]] if attributes.get("__file__") else attributes.get("__path__")
    return all(is_library_file(str(path)) for path in paths or ())


class CodeHasher:
    """Hashes the code reachable from `objects`, including their package even if it is installed."""

    def __init__(self, *objects: object, options: Iterable[str] = ()) -> None:
        """Compute `digest`, excluding the defaults of the first object's parameters `options`."""
        root: Any = getattr(objects[0], "func", objects[0])
        self._package = (getattr(root, "__module__", None) or "").partition(".")[0]
        self._root_function = inspect.unwrap(root.__init__ if inspect.isclass(root) else root)
        self._option_names = set(options)
        self._visited: dict[int, tuple[int, object]] = {}
        self._referenced_names: set[str] = set()
        self._user_modules: list[ModuleType] = []
        self._scanned_files: set[str] = set()
        self._source_directories: set[Path] = set()
        self._file_names: set[str] = set()
        self.module_names: set[str] = set()
        """The names of the user modules that the traversal reached."""
        self.digest = self.hash_objects(objects)

    def hash_objects(self, objects: Iterable[object]) -> str:
        """Hash what `objects` add to the code visited so far."""
        encoded_objects = [self._encode_value(target) for target in objects]
        encoded_members: dict[tuple[int, str], object] = {}
        # Iterate to a fixed point: a module's member may reference further modules and members.
        while members := {
            (module_index, name): value
            for module_index, module in enumerate(self._user_modules)
            for name, value in sorted(vars(module).items())
            if self._referenced_names & {name, *_DYNAMIC_ATTRIBUTE_LOOKUPS}
            and (module_index, name) not in encoded_members
        }:
            encoded_members |= {
                key: self._encode_variable(key[1], value) for key, value in members.items()
            }
        return hash_json([encoded_objects, list(filter(None, encoded_members.values()))])[:16]

    def find_referenced_files(self, option_values: Iterable[object] = ()) -> set[Path]:
        """Find the files that the code or `option_values` name, near the code or in the cwd."""
        parents = (directory.parent for directory in self._source_directories)
        directories = {Path(), *self._source_directories, *parents}
        names = {*self._file_names, *filter(_INPUT_FILE_PATTERN.fullmatch, map(str, option_values))}
        paths = (root / os.path.expanduser(name) for name in names for root in directories)  # noqa: PTH111
        return {path.resolve() for path in paths if os.path.isfile(path)}  # noqa: PTH113

    @property
    def referenced_objects(self) -> list[object]:
        """The objects that the traversal reached, such as global variables and closure cells."""
        return [value for _, value in self._visited.values()]

    def is_user_module(self, module_name: str) -> bool:
        """Return whether the module's code is hashed. Library code is identified by name only."""
        package = module_name.partition(".")[0]
        is_component = package == self._package or package.startswith("amcbench_")
        return (is_component and package not in _LIBRARY_PACKAGES) or not is_library_module(
            module_name
        )

    def _encode_variable(self, name: str, value: object) -> object:
        # Flags such as `use_cuda` are skipped, or the key would differ between machines.
        if name.startswith("__") or (type(value) is bool and re.search("(?i)cuda|gpu", name)):
            return None
        return [name, self._encode_value(value)]

    def _encode_value(self, value: Any) -> object:
        """Convert `value` to JSON-serializable data. A revisited object becomes its index."""
        if isinstance(value, str | os.PathLike) or type(value).__name__ == "device":
            return self._encode_string(str(value))
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if type(value) is tuple:
            return [self._encode_value(element) for element in value]
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        if isinstance(value, ModuleType):
            if not self.is_user_module(value.__name__):
                return value.__name__
            self._user_modules.append(value)
            self.module_names.add(value.__name__)
            return "module"
        if isinstance(value, type):
            return self._encode_class(value)
        if isinstance(value, FunctionType) and self.is_user_module(
            value.__globals__.get("__name__", "")
        ):
            return self._encode_function(value)
        if isinstance(value, FunctionType) and str(value.__module__).startswith("amcbench.api."):
            # Stored keys encode an API function as a wrapper and a function, which take an index
            # each. Do so whether or not it has a decorator.
            self._visited[-id(value)] = len(self._visited), value
            return [[self._encode_string(value.__name__)]]
        return self._encode_value(
            _get_object_state(value, self.is_user_module(type(value).__module__))
        )

    def _encode_string(self, text: str) -> str:
        if _INPUT_FILE_PATTERN.fullmatch(text):
            self._file_names.add(text)
        if text.isidentifier():
            self._referenced_names.add(text)
        if _DEVICE_PATTERN.fullmatch(text):
            return "device"
        return "path" if Path(text).is_absolute() and os.path.lexists(text) else repr(text)

    def _encode_class(self, cls: type) -> object:
        if not self.is_user_module(cls.__module__):
            return cls.__name__
        fields = vars(cls).get("__dataclass_fields__", {})
        members = {name: field.default_factory for name, field in fields.items()}
        for name, member in vars(cls).items():
            # The dunder members that Python generates differ between its versions.
            is_method = inspect.isfunction(member) and not name.startswith("__annotate")
            file = inspect.unwrap(member).__code__.co_filename if is_method else ""
            is_generated = fields and (is_library_file(file) or not linecache.getlines(file))
            if not name.startswith("__") or (is_method and not is_generated):
                members[f".{name}"] = member
        return self._encode_value((cls.__name__, cls.__bases__, *sorted(members.items())))

    def _encode_function(self, function: FunctionType) -> object:
        code, namespace = function.__code__, function.__globals__
        self.module_names.add(namespace.get("__name__", ""))
        self._source_directories.add(Path(code.co_filename).parent)
        trees, source_names = _encode_function_nodes(tuple(_find_function_nodes(code)))
        global_names, imported_modules = set[str](), []
        for nested_code in _walk_code_objects(code):
            self._referenced_names.update(nested_code.co_names)
            for constant in nested_code.co_consts:
                if isinstance(constant, str):
                    self._encode_string(constant)
            names, imports = _find_globals_and_imports(nested_code)
            global_names |= names
            imported_modules += [self._import_user_module(namespace, *spec) for spec in imports]
        used_names = (
            namespace.keys()
            if global_names & _DYNAMIC_GLOBAL_LOOKUPS
            else global_names & (source_names or global_names)
        )
        positional_names = reversed(code.co_varnames[: code.co_argcount])
        variables = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        if function is self._root_function:
            variables = {name: variables[name] for name in variables.keys() - self._option_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                variables[name] = cell.cell_contents
        variables |= {name: namespace[name] for name in used_names if name in namespace}
        encoded_variables = [
            self._encode_variable(name, variables[name]) for name in sorted(variables)
        ]
        return [
            trees or repr(_encode_bytecode(code)),
            list(filter(None, encoded_variables)),
            self._encode_value(tuple(imported_modules)),
            self._encode_monkey_patches(namespace),
        ]

    def _import_user_module(
        self, namespace: dict[str, Any], name: str, fromlist: Any, level: int
    ) -> object:
        """Run an import statement from a function's body. Return None for a library."""
        with suppress(Exception):
            package = name.partition(".")[0]
            is_imported = level or package in sys.modules
            origin = "" if is_imported else getattr(find_spec(package), "origin", None) or ""
            if level or (self.is_user_module(package) and not is_library_file(origin)):
                return __import__(name, namespace, {}, fromlist, level)
        return None

    def _encode_monkey_patches(self, namespace: dict[str, Any]) -> list[object]:
        """Encode a module's top-level `library.name = ...`, which the traversal cannot reach."""
        file = namespace.get("__file__")
        if not file or namespace["__name__"] == "__main__" or file in self._scanned_files:
            return []
        self._scanned_files.add(file)
        patches = []
        for statement in _parse_source(_read_source(file))[0].body:
            if isinstance(statement, ast.Assign) and type(statement.targets[0]) is ast.Attribute:
                target = namespace.get(ast.unparse(statement.targets[0]).partition(".")[0])
                if isinstance(target, ModuleType) and not self.is_user_module(target.__name__):
                    values = tuple(map(namespace.get, _list_names(statement.value)))
                    patches += [_encode_syntax_tree(statement), self._encode_value(values)]
        return patches


def _get_object_state(value: Any, has_user_type: bool) -> tuple[Any, ...]:
    """Return the values to hash for an object that is not a module, a class or a user function."""
    cls, attributes = type(value), getattr(value, "__dict__", {})
    attribute_items = tuple(sorted(attributes.items(), key=lambda item: item[0]))
    if value is os.environ or value is sys.modules or isinstance(value, logging.Logger):
        return ()
    if isinstance(value, Mapping):
        return cls, *value.items()
    if isinstance(value, list | tuple):
        return cls, *value
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=lambda element: getattr(element, "__name__", repr(element))))
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if hasattr(cls, "__array__"):
        return (_hash_array(value),)
    if hasattr(cls, "state_dict") and hasattr(cls, "modules"):
        return repr(value), value.state_dict(), *map(type, value.modules())
    if has_user_type or isinstance(value, SimpleNamespace) or cls.__name__ == "Namespace":
        return cls, *attribute_items
    if wrapped := getattr(value, "__wrapped__", None) or attributes.get("func"):
        return (wrapped,)
    if callable(value):
        return (getattr(value, "__name__", cls.__name__),)
    data_items = (
        (name, attribute)
        for name, attribute in attribute_items
        if isinstance(attribute, _SCALAR_TYPES) or hasattr(attribute, "dtype")
    )
    return cls, *data_items, "" if attributes or " at 0x" in repr(value) else repr(value)


def _hash_array(array: Any) -> str:
    import numpy as np

    if hasattr(array, "detach"):
        array = array.detach().cpu().reshape(-1).view(sys.modules["torch"].uint8)
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.shape}{hashlib.sha256(content).hexdigest()}"


def _read_source(file: str) -> str:
    """Read `file` through linecache, which also holds a notebook's cells."""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def _find_function_nodes(code: CodeType) -> list[_FunctionNode]:
    """Return the syntax trees of `code`, or none if its source is missing or has since changed."""
    _, nodes, compiled = _parse_source(_read_source(code.co_filename))
    is_file = Path(code.co_filename).is_file()
    current = compiled.get((code.co_qualname, _encode_bytecode(code))) if is_file else code
    candidates = nodes.get((code.co_name, current.co_firstlineno), []) if current else []
    if not current or len(candidates) < 2:
        return candidates

    def count_instructions(node: Any) -> int:
        body = node.body
        return sum(
            (body.lineno, body.col_offset)
            <= (line, column)
            < (body.end_lineno, body.end_col_offset)
            for line, _, column, _ in current.co_positions()
            if column
        )

    # Of several lambdas on one line, select the innermost that spans the instructions.
    selected = max(reversed(candidates), key=count_instructions)
    return [
        node for node in candidates if node in ast.walk(selected) and count_instructions(selected)
    ]


@cache
def _parse_source(
    source: str,
) -> tuple[ast.Module, dict[object, list[_FunctionNode]], dict[Any, CodeType]]:
    """Return the tree, its functions by (name, line), and their code by (qualname, bytecode)."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return ast.parse(""), {}, {}
    nodes: dict[object, list[_FunctionNode]] = {}
    scopes = [tree.body, *(node.body for node in tree.body if isinstance(node, ast.ClassDef))]
    for node in ast.walk(tree):
        if isinstance(node, _FunctionNode):
            line = min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
            # Defaults are hashed by value instead, and annotations cannot affect the result.
            if any(node in scope for scope in scopes):
                node.args.defaults, node.args.kw_defaults = [], []
            vars(node)["returns"] = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    compiled = {
        (code.co_qualname, _encode_bytecode(code)): code for code in _walk_code_objects(module)
    }
    return tree, nodes, compiled


def _list_names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _encode_syntax_tree(node: Any) -> object:
    """Encode `node` like `ast.dump`, without docstrings or empty fields, which vary by version."""
    if isinstance(node, list):
        return [
            _encode_syntax_tree(child)
            for child in node
            if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
        ]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _encode_syntax_tree(value) for name, value in ast.iter_fields(node) if value}
    return [type(node).__name__, fields]


@cache
def _encode_function_nodes(nodes: tuple[_FunctionNode, ...]) -> tuple[object, set[str]]:
    """Return the encoded syntax trees of `nodes`, and the names that occur in them."""
    return _encode_syntax_tree(list(nodes)), {name for node in nodes for name in _list_names(node)}


@cache
def _find_globals_and_imports(code: CodeType) -> tuple[set[str], list[tuple[str, Any, int]]]:
    """Return the global names that `code` loads, and each import's (module, fromlist, level)."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    return {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}, [
        (op.argval, ops[index - 1].argval, ops[index - 2].argval)
        for index, op in enumerate(ops)
        if op.opname == "IMPORT_NAME"
    ]


def _walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code_objects(constant)


@cache
def _encode_bytecode(code: CodeType) -> tuple[object, ...]:
    def encode_constant(value: object) -> object:
        if isinstance(value, CodeType):
            return _encode_bytecode(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    return code.co_code, code.co_names, code.co_varnames, *map(encode_constant, code.co_consts)
