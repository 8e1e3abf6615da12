import os
import random
from contextlib import suppress

import pytest

from caravan.errors import UserError
from caravan.store.inspect import check_draft, inspect_model
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import write_gguf


def test_real_models(small_model, medium_model, embedding_model, rerank_model):
    assert inspect_model(small_model) == "generate"
    assert [inspect_model(m) for m in (embedding_model, rerank_model)] == ["embed", "rerank"]
    check_draft(medium_model, small_model)
    with pytest.raises(UserError, match="30,522 tokens against 49,152"):
        check_draft(small_model, embedding_model)


@pytest.mark.parametrize(
    ("metadata", "task"),
    [
        ({"llama.pooling_type": 0}, "generate"),
        ({"llama.pooling_type": 3}, "embed"),
        ({"llama.attention.causal": False}, "embed"),
        ({"llama.pooling_type": 4}, "rerank"),
    ],
)
def test_task(tmp_path, metadata, task):
    assert inspect_model(*write_gguf(tmp_path, **metadata)) == task


def test_draft_with_other_tokens(tmp_path):
    (target,) = write_gguf(tmp_path, "target.gguf", tokens="abc")
    (draft,) = write_gguf(tmp_path, "draft.gguf", tokens="axc")
    with pytest.raises(UserError, match=r"draft\.gguf .* \(token 1 is 'x' against 'b'\)"):
        check_draft(target, draft)


def test_a_draft_may_differ_in_padding_only(tmp_path):
    (target,) = write_gguf(tmp_path, "target.gguf", tokens=["a", "b", "[PAD2]", "[PAD3]"])
    (padded,) = write_gguf(tmp_path, "padded.gguf", tokens=["a", "b", "[PAD2]"])
    (longer,) = write_gguf(tmp_path, "longer.gguf", tokens="abc")
    check_draft(target, padded)
    with pytest.raises(UserError, match="3 tokens against 2"):
        check_draft(target, longer)


def test_every_truncation_is_found(tmp_path):
    (path,) = write_gguf(tmp_path)
    for size_bytes in range(path.stat().st_size - 1, 3, -1):
        os.truncate(path, size_bytes)
        with pytest.raises(UserError, match="truncated"):
            inspect_model(path)


def test_damaged_headers_raise_only_user_errors(tmp_path):
    (path,) = write_gguf(tmp_path)
    intact, rng, survived = path.read_bytes(), random.Random(0), 0
    for _ in range(1000):
        data = bytearray(intact)
        data[rng.randrange(260)] = rng.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        with suppress(UserError):
            inspect_model(path)
            survived += 1
    assert 0 < survived < 1000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\1\0\0\0" + bytes(40), "version 1"),
        (b"GGUF\3\0\0\0" + bytes(40), "no model weights"),
    ],
)
def test_files_that_are_not_models(tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(UserError, match=message):
        resolve_model(str(tmp_path / "m.gguf"))


def test_projector(tmp_path):
    with pytest.raises(UserError, match="projector"):
        inspect_model(*write_gguf(tmp_path, architecture="clip"))


def test_split_model(tmp_path):
    first, second, third = write_gguf(tmp_path, shards=3)
    assert resolve_model(str(second)) == resolve_model(str(tmp_path)) == first
    assert inspect_model(first) == "generate"
    os.truncate(third, 1000)
    with pytest.raises(UserError, match=f"{third.name} is truncated"):
        resolve_model(str(first))
    second.unlink()
    with pytest.raises(UserError, match=f"not found: .*{second.name}"):
        resolve_model(str(first))
    with pytest.raises(UserError, match="one of 3 shards"):
        inspect_model(first.rename(tmp_path / "renamed.gguf"))
