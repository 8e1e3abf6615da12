"""Templates that jinja2 alone would refuse. Each expected text is what llama.cpp's Jinja prints."""

import pytest

from caravan.chat.prompt.template import Template
from caravan.chat.request import ChatError

CASES = [
    ("{{ 'a' + 1 + 0.5 + true + none + ['b'] + {'c': 1} }}", "a10.5True['b']{'c': 1}"),
    ("{{ 1 + 'a' }} {{ none + 'a' }} {{ missing + 'a' + schema.title }}", "1a a a"),
    ("{{ 1 + 2 }} {{ ([1] + [2]) | tojson }}", "3 [1, 2]"),
    ("[{{ schema.a.b['c'] }}{{ [][-1]['role'] }}] {{ schema.a.b is defined }}", "[] False"),
    ("{% for k, v in schema.properties.items() %}x{% else %}empty{% endfor %}", "empty"),
    ("[{{ schema.title.strip() }}{{ schema.title.replace('a', 'b') }}]", "[]"),
    ("{{ schema.default | items | length }} {{ schema.default | unique | length }}", "0 0"),
    ("{{ [1, 2, 3] | select('odd') | length }} {{ ([1, 2] | map('string'))[1] }}", "2 2"),
    ("{{ 'some' if [schema] | selectattr('title') else 'none' }}", "none"),
    ("{{ '<a>' | safe + '\"b\"' }}", '<a>"b"'),
    ("{% set a = [1] %}{% set _ = a.append(2) %}{{ a | tojson }}", "[1, 2]"),
]


@pytest.mark.parametrize(("source", "text"), CASES)
def test_it_renders_as_in_llama_cpp_every_time(source, text):
    template = Template(source, {"schema": {"default": None}})
    assert [template.render({}), template.render({})] == [text, text]


@pytest.mark.parametrize(
    "source", ["{{ missing + 1 }}", "{{ missing() }}", "{{ [1] + 1 }}", "{{ 'a' + {}.items }}"]
)
def test_what_llama_cpp_refuses_is_still_refused(source):
    with pytest.raises(ChatError):
        Template(source, {}).render({})
