"""`llama-server`'s flags, against llama.cpp's own list of them and against the manual."""

import re
import shlex
from pathlib import Path

import pytest

from benchmarks.llama_source import llama_cpp_source
from caravan.cli import llama_flags, parse_arguments
from caravan.cli.flags import CLUSTER_FLAGS, MODEL_FLAGS, read_config
from caravan.config.errors import validate
from caravan.errors import UserError

MANUAL = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
TAKEN = [*llama_flags.SPELLINGS, *llama_flags.VALUES, *llama_flags.SWITCHES, llama_flags.ALWAYS]
TAKEN += llama_flags.ADAPTER_FLAGS
FORMER = {"--mlock", "--no-mmap"}  # gone from llama.cpp, but not from people's scripts


def words(groups):
    return {word for group in groups for word in group.split()}


def flags_in(text):
    return set(re.findall(r"(?<=[` ])--?[A-Za-z][a-zA-Z-]*", " ".join(re.findall("`.*?`", text))))


def config(line):
    return read_config(parse_arguments(["serve", *shlex.split(line)]))


@pytest.fixture(scope="module")
def theirs():
    """The spellings of each of `llama-server`'s options."""
    options = []
    for option in (llama_cpp_source() / "common/arg.cpp").read_text().split("add_opt(")[1:]:
        programs = re.search(r"set_examples\(\{([^}]*)", option)
        spellings = re.match(r'common_arg\((?:\s*//.*)*((?:\s*\{\s*"-[^}]*\},)+)', option)
        if spellings and (not programs or re.search("SERVER|COMMON", programs[1])):
            options.append(set(re.findall(r'"(-[^"]+)"', spellings[1])))
    assert len(options) > 200
    return options


def test_every_spelling_is_llama_servers(theirs):
    assert words([*TAKEN, *llama_flags.REFUSED]) - set().union(*theirs) == FORMER
    for group in [*llama_flags.VALUES, *llama_flags.SWITCHES]:
        assert any(set(group.split()) <= option for option in theirs), group


def test_no_short_flag_is_misread_as_one_of_ours(theirs):
    """As `-mm FILE` would be for `-m m FILE`."""
    known = words([*TAKEN, *llama_flags.REFUSED, "-h", *(row[0] for row in MODEL_FLAGS.values())])
    letters = {flag for flag in known if len(flag) == 2}
    short = {flag for flag in set().union(*theirs) - known if not flag.startswith("--")}
    assert not {flag for flag in short if flag[:2] in letters}
    assert not {flag for flag in short for other in known if other.startswith(flag)}


def test_a_command_line_becomes_a_config():
    found = config(
        "-hf o/r:Q4_0 -hfd o/d -ngld all -td 2 -ctkd q8_0 --spec-draft-n-max 3 --gpu-layers 9"
        " -b 1024 -ub 256 -tb 6 -fa -ctk q8_0 -ctv Q4_0 -cram 0 -sm row -ts 3/1 -ncmoe 4 -nkvo"
        " --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 4096 --temp 0.6 --top-k 20 --jinja"
        """ -rea off --chat-template-kwargs '{"a": 1}' -cb --metrics"""
    )
    model = {
        "model": "o/r:Q4_0",
        "speculation": 3,
        "n_gpu_layers": 9,
        "ram_cache_mb": 0,
        "split_mode": "row",
        "tensor_split": [3, 1],
        "n_cpu_moe": 4,
        "draft": {"model": "o/d", "n_gpu_layers": -1, "threads": 2, "context": {"type_k": "q8_0"}},
        "context": {
            "n_batch": 1024,
            "n_ubatch": 256,
            "n_threads_batch": 6,
            "flash_attn": "enabled",
            "type_k": "q8_0",
            "type_v": "q4_0",
            "offload_kqv": False,
            "rope_scaling_type": "yarn",
            "rope_freq_scale": 0.25,
            "yarn_orig_ctx": 4096,
        },
        "sampling": {"temperature": 0.6, "top_k": 20},
        "chat_template_kwargs": {"a": 1, "enable_thinking": False},
    }
    assert found == validate({"models": [model]})


def test_each_flag_changes_the_config():
    values = {"-fa": "off", "-rea": "on", "--chat-template-kwargs": """'{"a": 1}'"""}
    values |= {"-sm": "none", "--pooling": "cls", "--rope-scaling": "yarn", "-b": "4096"}
    values |= dict.fromkeys(["-ctk", "-ctv", "-ctkd", "-ctvd"], "q8_0")
    values |= {"--samplers": "top_k", "--sampler-seq": "k"}
    firsts = [group.split()[0] for group in llama_flags.VALUES]
    lines = [f"{flag} {values.get(flag, 1)}" for flag in firsts]
    lines += [group.split()[0] for group in llama_flags.SWITCHES if "rerank" not in group]
    for line in lines:
        base = "-m a" if "embedding" in line else "-m a -md b"
        assert config(f"{base} {line}") != config(base), line
    for line in ("--reranking", "--embeddings --pooling rank"):
        assert config(f"-m a {line}").models[0].task == "rerank"


def test_samplers_and_breakers_are_read_as_llama_server_reads_them():
    def sampling(line):
        return config(f"-m a {line}").models[0].sampling

    assert sampling("--samplers 'min-p;Temp;xtc'").samplers == ["min_p", "temperature", "xtc"]
    assert sampling("--samplers temp").samplers == ["temperature"]
    assert sampling("--sampling-seq typ").samplers == ["temperature", "typ_p", "top_p"]
    breaker = "--dry-sequence-breaker"
    assert sampling(rf"{breaker} '\n' {breaker} Bob:").dry_sequence_breakers == ["\n", "Bob:"]
    assert sampling(f"{breaker} a {breaker} none").dry_sequence_breakers == []


def test_a_reply_cap_comes_from_n_predict():
    assert [config(f"-m a -n {n}").models[0].max_tokens for n in (64, -1)] == [64, None]


def test_adapters_keep_the_order_of_their_flags():
    line = "-m a --lora sql=o/r:F16 --lora-scaled x/b.gguf:0.5,c=x/p:-1 --lora x/d.v2/,o/e"
    assert [(a.name, a.model, a.scale) for a in config(line).models[0].adapters] == [
        ("sql", "o/r:F16", 1),
        ("b", "x/b.gguf", 0.5),
        ("c", "x/p", -1),
        ("d.v2", "x/d.v2/", 1),
        ("e", "o/e", 1),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m a -ctk q9", "^-ctk: should be one of f16"),
        ("-m a --temp hot", "^--temp: should be a valid number"),
        ("-m a --samplers magic", "^--samplers: 'magic' is not one of the samplers .*, xtc$"),
        ("-m a -ngld 9", "-ngld needs --draft"),
        ("-m a --rerank --task embed", "--rerank contradicts another flag"),
        ("--config {file} -fa on", "-fa does not go with --config: set context.flash_attn"),
    ],
)
def test_a_bad_value_names_its_flag(line, message, tmp_path):
    (tmp_path / "c.yaml").write_text("models: [{model: a}]")
    with pytest.raises(UserError, match=message):
        config(line.format(file=tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-mmu https://a/b", "llama-server's -mmu is not supported: download the file"),
        ("--no-mmap", "llama-server's --no-mmap is not supported"),
        ("-s 1", "llama-server's -s is not supported: send the field of that name"),
        ("-ub many", "-ub: should be a whole number, not 'many'"),
        ("--lora-scaled b.gguf", "--lora-scaled: should be [NAME=]PATH:SCALE, not 'b.gguf'"),
        ("--lora sql=", "--lora: should be [NAME=]PATH"),
        ("--rope-scale 0", "--rope-scale: should be a number above 0"),
    ],
)
def test_a_refusal_says_what_to_do(line, message, capsys):
    with pytest.raises(SystemExit):
        config(f"-m a {line}")
    assert message in capsys.readouterr().err


def test_the_manual_lists_what_is_taken_and_nothing_else(theirs):
    def first_column(heading):
        section = MANUAL.split(f"\n### {heading}\n")[1].split("\n#")[0]
        return flags_in(" ".join(re.findall(r"(?m)^\|([^|]*)", section)))

    own = words(row[0] for row in (MODEL_FLAGS | CLUSTER_FLAGS).values())
    shared = (own | {"--api-key", "--offline", "--no-mmproj", "--no-mmproj-auto"}) & set().union(
        *theirs
    ) - {"--draft"}
    assert first_column("Flags that work") == words(TAKEN) | shared
    assert first_column("Flags that are refused") <= words(llama_flags.REFUSED)
