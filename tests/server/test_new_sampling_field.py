"""A field of `Sampling` needs no code but the sampler's to reach it from every direction."""

import subprocess
import sys

_WITH_ONE_MORE_FIELD = """
import sys, types
from importlib.util import find_spec
from pathlib import Path

name = "caravan.cluster.sampling.settings"
field = '    novel_p: Annotated[float, Tunable(0, 1, gguf_key="new")] = 1.0\\n'
source = Path(find_spec(name).origin).read_text().replace("    min_p:", field + "    min_p:")
module = sys.modules[name] = types.ModuleType(name)
exec(source, vars(module))

from caravan import Sampler
from caravan.config.entry import read_settings
from caravan.server.dialects.body import parse
from caravan.server.dialects.openai.completions import CompletionBody
from caravan.server.models import ServedModel, sampling_defaults

[config] = read_settings({"model": sys.argv[1], "sampling": {"novel_p": 0.25}}).models
model = ServedModel.load(config, Path(sys.argv[1]))
for body in (b'{"prompt": "a"}', b'{"prompt": "a", "novel_p": 0.5}'):
    print(parse(body, CompletionBody).settings(model).sampling.novel_p)
print(Sampler(novel_p=0.75).settings.novel_p)
print(sampling_defaults(type(config.sampling)(), {"general.sampling.new": "0.125"})["novel_p"])
"""


def test_it_comes_from_the_config_a_request_python_and_a_gguf(small_model):
    command = [sys.executable, "-c", _WITH_ONE_MORE_FIELD, small_model]
    assert subprocess.check_output(command, text=True).split() == ["0.25", "0.5", "0.75", "0.125"]
