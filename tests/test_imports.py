"""Who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import caravan

ROOT = Path(__file__).parent.parent


def imports(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("cluster", "caravan.cluster numpy msgspec"),
        ("caravan/kernels", "caravan.kernels numpy"),
        (
            "caravan/llama",
            "caravan.cluster caravan.kernels caravan.llama numpy msgspec psutil"
            " llama_cpp llguidance",
        ),
        ("actors", "caravan.cluster caravan.llama caravan.actors numpy msgspec psutil ray"),
    ],
)
def test_the_lower_layers_import_only_what_they_may(folder, allowed):
    found = list(imports(folder))
    assert found
    assert [x for x in found if not within(x[1], *allowed.split(), *sys.stdlib_module_names)] == []


def test_llama_cpp_stays_in_its_layer_and_torch_stays_out():
    found = [x for folder in ("cluster", "actors", "deploy", "caravan") for x in imports(folder)]
    users = {path.parent for path, name in found if within(name, "llama_cpp")}
    assert users == {ROOT / "caravan" / "llama"}
    assert [x for x in found if within(x[1], "torch", "tests", "benchmarks")] == []


def test_the_public_api_loads_ray_only_for_the_application():
    names = [name for name in caravan.__all__ if name != "build_app"]
    code = f"import sys; from caravan import {', '.join(names)}; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert callable(caravan.build_app)
    assert not hasattr(caravan, "Engine")
