"""The code hashes of release 0.1.0, so that the runs which it finished stay finished.

That release hashed source text, or bytecode for Python objects. The hashed values must not change.
"""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from amcbench.utils.files import hash_json

VERSION_1_HASHES = {
    "cnn2": "f8816c6f0b7658d3",
    "cnn4": "a8cb7c28e6701333",
    "resnet": "2c225c4f6fbe8be7",
    "densenet": "739e0984f66b8913",
    "ic_amcnet": "12f2f10dd79c40b3",
    "mcnet": "62be9550cb6ea786",
    "cnn1d_pf": "f0cd1d33a8d101e5",
    "lstm2": "9d88391e55782a8a",
    "gru2": "885f5a62a6bae4f7",
    "cgdnet": "eeb671f0a8603840",
    "cldnn": "89a7fc3ee144da92",
    "cldnn_west": "f280198c2f88c2f9",
    "mcldnn": "dd68a56faaccb808",
    "pet_cgdnn": "69f61c57c1d7cc23",
    "dae": "6873ddcab06448ae",
    "dae_td": "888981a954728987",
    "cumulants": "01a5f7012a028f97",
    "iqformer": "862b5749bd0e4171",
    "tldnn": "9949bcf6283af887",
    "amc_net": "874b481f75e054e7",
    "awn": "a54675ba9a912900",
    "fea_t": "26427ef2975274e4",
    "ulcnn": "04ef7719b5bf952d",
    "sprint": "26fa7f7dc4338bcf",
    "tcgdnn": "d57c4edf2b8ffd6d",
    "tcgdnn_a": "dab5972e1ac3d582",
    "tcgdnn_b": "dab5972e1ac3d582",
    "tcgdnn_c": "4e3ad78aa58a6834",
    "tcgdnn_d": "3f5014d8143a8d68",
    "tcn_gru": "caa65bd74133cf95",
    "tcn_gru_wop": "b4c10b6d299e1b77",
    "tcn4": "39a7df82ed9b2297",
    "tcn4_wop": "ac70f9cda0925ef5",
    "gru2_h64": "60fec2695196f4f6",
    "gru2_h64_wop": "cdb4f7de942b61c2",
    "cumulant_features": "5dff25eb87bd03de",
    "carrier_offset": "823c77750b4b7f68",
    "phase_rotation": "6bb1ebb1326436f7",
    "gain": "2f19166c7bc3c4b7",
    "sample_rate_error": "d6f0f1e9b20bad73",
    "iq_imbalance": "a7b7ef6de3c2c086",
    "dc_offset": "25ddacfb46dbef1f",
    "interferer": "0edb451c8440039e",
    "svd_entropy": "df33a2fa59c0c27b",
    "iq": "0460293dd1771507",
    "unit_rms": "d3cad9e3183a09ac",
    "ap": "9d4ec4c21cb426d0",
    "ap_minmax": "12029721968e8465",
    "ap_range": "63a8bb6168a2545c",
    "ap_fold": "1a8b6cf57ed675ab",
    "iq_ap": "250c7f51d5054ca2",
}
"""The code hash that run keys use for version "1" of each shipped component."""
_CONFIG_FILE_PATTERN = re.compile(r".{1,200}\.(json|ya?ml|toml|ini|cfg)")
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))


def hash_user_file(path: Path, roots: Sequence[Path]) -> str:
    """Hash the file `path`, and the modules and config files under `roots` that it references."""
    return hash_json(sorted(_collect_sources(path, roots, package=None, visited=set())))


def hash_plugin_objects(*objects: object) -> str:
    """Hash the modules that define the objects, and the plugin modules that those import."""
    return hash_json([_encode_plugin_object(target) for target in objects])


def hash_live_objects(*objects: object) -> str:
    """Hash `objects` as loaded in memory: in a notebook, the file is missing or newer."""
    return hash_json([_encode_live_object(target, {}) for target in objects])


def _encode_plugin_object(target: object) -> object:
    if isinstance(target, partial):
        arguments = [*target.args, *sorted(target.keywords.items())]
        return [_encode_plugin_object(value) for value in (target.func, *arguments)]
    if isinstance(target, tuple):
        return [_encode_plugin_object(element) for element in target]
    name = getattr(target, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    if package == "torch" or not file.endswith(".py"):
        return _encode_live_object(target, {})
    sources = _collect_sources(Path(file), [], package, visited=set())
    # A factory's closure distinguishes the build functions that it returns.
    captured = [cell.cell_contents for cell in getattr(target, "__closure__", None) or ()]
    scalars = [repr(value) for value in captured if isinstance(value, _SCALAR_TYPES)]
    return [getattr(target, "__qualname__", ""), scalars, sorted(sources)]


def _collect_sources(
    path: Path, roots: Sequence[Path], package: str | None, visited: set[Path]
) -> Iterator[str]:
    if path in visited:
        return
    visited.add(path)
    source = decode_source(path.read_bytes())
    yield source
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and _CONFIG_FILE_PATTERN.fullmatch(str(node.value)):
            for file in (directory / str(node.value) for directory in (path.parent, *roots)):
                if file.is_file() and file not in visited:
                    visited.add(file)
                    yield file.read_text(encoding="latin-1")
        for level, module, name in _get_imports(node):
            top_package = module.partition(".")[0]
            directories = [path.parents[level - 1]] if level else list(roots)
            if not level and (top_package == package or top_package.startswith("amcbench_")):
                directories += _find_install_directory(top_package)
            bases = [directory.joinpath(*module.split(".")) for directory in directories]
            stems = [stem for base in bases for stem in (base / name, base)]
            files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
            if imported := next((file for file in files if file.is_file()), None):
                yield from _collect_sources(imported, roots, package, visited)


def _get_imports(node: ast.AST) -> list[tuple[int, str, str]]:
    if isinstance(node, ast.Import):
        return [(0, alias.name, "") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(node.level, node.module or "", alias.name) for alias in node.names]
    return []


def _find_install_directory(package: str) -> list[Path]:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return []
    return [Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]]


def _is_library_module(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    if module_name == "__main__" or module is None:
        return False
    file = getattr(module, "__file__", None)
    directories = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    return file is None or file.startswith(directories) or "site-packages" in file


def _encode_live_object(target: object, visited: dict[int, object]) -> object:
    def encode_values(*values: object) -> list[object]:
        return [_encode_live_object(value, visited) for value in values]

    if isinstance(target, _SCALAR_TYPES):
        return repr(target)
    if isinstance(target, list | tuple):
        return encode_values(*target)
    if isinstance(target, set | frozenset):
        return sorted(map(repr, target))
    if isinstance(target, dict):
        return encode_values(*target.items())
    if isinstance(target, ModuleType):
        return target.__name__
    if isinstance(target, CodeType):
        return encode_values(target.co_code, target.co_names, target.co_consts)
    if isinstance(target, partial):
        return encode_values(target.func, target.args, target.keywords)
    if isinstance(target, property):
        return encode_values(target.fget)
    if not isinstance(target, type) and hasattr(target, "tolist"):
        return repr(target.tolist())
    if hasattr(target, "__wrapped__"):
        return encode_values(target.__wrapped__)
    name = getattr(target, "__name__", type(target).__name__)
    if id(target) in visited or _is_library_module(
        getattr(target, "__module__", None) or "builtins"
    ):
        # For a library object, such as a namespace, hash only the scalar attributes.
        attributes = {} if callable(target) else getattr(target, "__dict__", {})
        return [
            name,
            encode_values(
                *(item for item in attributes.items() if isinstance(item[1], _SCALAR_TYPES))
            ),
        ]
    visited[id(target)] = target
    if isinstance(target, FunctionType):
        cells = [cell.cell_contents for cell in target.__closure__ or ()]
        global_values = _get_referenced_globals(target)
        return encode_values(
            target.__code__, target.__defaults__, target.__kwdefaults__, cells, global_values
        )
    members = sorted(getattr(target, "__dict__", {}).items())
    user_members = [
        item for item in members if not item[0].startswith("__") or inspect.isfunction(item[1])
    ]
    return encode_values(
        name, target.__bases__ if isinstance(target, type) else type(target), user_members
    )


def _get_referenced_globals(function: FunctionType) -> list[object]:
    names, global_names, pending = set[str](), set[str](), [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        global_names.update(
            op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"
        )
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    global_values = [
        function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())
    ]
    modules = [
        value
        for value in global_values
        if isinstance(value, ModuleType) and not _is_library_module(value.__name__)
    ]
    return global_values + [
        vars(module)[name] for module in modules for name in sorted(names & vars(module).keys())
    ]
