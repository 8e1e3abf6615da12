"""Who may import what."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import caravan

ROOT = Path(__file__).parent.parent

# Each part of `caravan`: the other parts that it may import, and the libraries.
RULES = {
    "errors": ("", ""),
    "terminal": ("", ""),
    "cluster": ("", "msgspec numpy"),
    "kernels": ("", "numpy"),
    "media": ("cluster", "PIL numpy"),
    "llama": (
        "errors cluster kernels media",
        "llama_cpp llguidance msgspec numpy psutil tokenizers",
    ),
    "chat": ("errors cluster media llama", "jinja2 llguidance"),
    "config": ("errors cluster llama", "pydantic pydantic_core yaml"),
    "store": (
        "errors terminal cluster llama",
        "filelock gguf huggingface_hub numpy sentencepiece tqdm",
    ),
    "actors": ("cluster llama", "msgspec numpy ray"),
    "server": (
        "errors cluster media llama chat config store",
        "aiohttp fastapi fastapi_offline gguf msgspec numpy opentelemetry prometheus_client "
        "starlette yarl",
    ),
    "deploy": (
        "errors terminal cluster media llama config store actors server",
        "fastapi msgspec psutil ray uvicorn",
    ),
    "cli": (
        "errors terminal cluster kernels media llama config store server deploy",
        "aiohttp msgspec numpy",
    ),
}


def read_source():
    """Each module's syntax tree, by its name within `caravan`."""
    package = ROOT / "caravan"
    paths = [*package.glob("*.py"), *package.glob("*/**/*.py")]  # the first * enters the links
    names = (".".join(path.relative_to(package).with_suffix("").parts) for path in paths)
    trees = dict(zip(names, (ast.parse(path.read_text()) for path in paths), strict=True))
    return {name: tree for name, tree in trees.items() if name != "__init__"}


SOURCE = read_source()


def imports(module):
    """Those inside functions too."""
    for node in ast.walk(SOURCE[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    """The modules of ours that it imports."""
    for name in imports(module):
        if name.startswith("caravan."):
            name = name.removeprefix("caravan.")
            options = (name, f"{name}.__init__", name.rpartition(".")[0])
            yield next(filter(SOURCE.__contains__, options), f"{options[2]}.__init__")


def part_of(module):
    return module.partition(".")[0]


def test_the_table_has_every_part_and_no_cycle():
    assert set(map(part_of, SOURCE)) == set(RULES)
    TopologicalSorter({part: parts.split() for part, (parts, _) in RULES.items()}).prepare()


@pytest.mark.parametrize("part", RULES)
def test_a_part_imports_only_what_it_may(part):
    parts, libraries = (text.split() for text in RULES[part])
    for module in (module for module in SOURCE if part_of(module) == part):
        assert set(map(part_of, own_imports(module))) <= {part, *parts}, module
        outside = set(map(part_of, imports(module))) - {"caravan", *sys.stdlib_module_names}
        assert outside <= set(libraries), module


def test_no_modules_import_each_other():
    TopologicalSorter({module: set(own_imports(module)) for module in SOURCE}).prepare()


def test_no_folders_beside_each_other_import_each_other():
    def folder(module):
        return tuple(module.split(".")[:-1])

    graph = defaultdict(set)
    for module in SOURCE:
        for ours, theirs in ((folder(module), folder(other)) for other in own_imports(module)):
            pairs = enumerate(zip(ours, theirs, strict=False), 1)
            if depth := next((n for n, (a, b) in pairs if a != b), 0):
                graph[ours[:depth]].add(theirs[:depth])
    assert ("cluster", "kv") in graph["cluster", "engine"]
    TopologicalSorter(graph).prepare()


def test_one_package_uses_rays_private_api():
    def uses_it(module):
        names = [name for name in imports(module) if part_of(name) == "ray"]
        nodes = ast.walk(SOURCE[module])
        names += [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        ours = (name for name in names if part_of(name) in ("ray", "serve"))
        return any("._" in name.replace(".__version__", "") for name in ours)

    assert {module.rpartition(".")[0] for module in SOURCE if uses_it(module)} == {
        "deploy.ray_private"
    }


def test_no_class_or_constant_has_two_meanings():
    definitions = defaultdict(set)
    for tree in SOURCE.values():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                definitions[node.name].add(ast.dump(node))
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                definitions[node.targets[0].id].add(ast.dump(node.value))
    public = {name for name in definitions if name[0].isupper() and len(name) > 1}
    of_every_command = {"SUMMARY", "DESCRIPTION", "EXAMPLES"}
    assert [name for name in public - of_every_command if len(definitions[name]) > 1] == []


def loaded_by(code):
    """The libraries that are in memory after `code`."""
    listing = "import sys; print(*sys.modules, file=sys.stderr)"
    run = subprocess.run([sys.executable, "-c", f"{code}\n{listing}"], capture_output=True)
    assert run.returncode == 0, run.stderr
    libraries = {name for _, libraries in RULES.values() for name in libraries.split()}
    return libraries & set(run.stderr.decode().split())


def test_the_public_api_loads_ray_only_for_the_application():
    names = [name for name in caravan.__all__ if name != "build_app"]
    loaded = loaded_by(f"from caravan import {', '.join(names)}")
    assert "llama_cpp" in loaded
    assert "ray" not in loaded
    assert callable(caravan.build_app)
    assert not hasattr(caravan, "Engine")


def test_the_command_reads_its_arguments_without_a_library():
    assert loaded_by("import caravan.cli; caravan.cli.parse_arguments(['serve', 'm'])") == set()
