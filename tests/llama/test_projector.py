import ctypes
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import gguf
import numpy as np
import pytest

from caravan.cluster.media import BadMediaError, MediaChunk, MediaFile
from caravan.llama import projector as projector_module
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.library import mtmd_library
from caravan.llama.model import Model
from caravan.llama.projector import LlamaProjector
from caravan.llama.projector_file import check_pair, read_projector
from caravan.media.formats import sniff
from tests.support.pictures import colour_picture, noise_picture, tone
from tests.support.tiny_projectors import (
    PAIR_KINDS,
    Pair,
    reference_chunks,
    reference_logits,
    write_tiny_pair,
    write_tiny_projector,
)
from tests.support.tiny_weights import WIDTH

SILENT_MP3_FRAME = b"\xff\xfb\x90\xc0".ljust(417, b"\0")  # 1,152 samples at 44.1 kHz


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return cache(partial(write_tiny_pair, tmp_path_factory.mktemp("pairs")))


@pytest.fixture(scope="module")
def projector(pair):
    return cache(lambda kind: LlamaProjector(pair(kind).spec()))


def media(data):
    return MediaFile.of(sniff(data), data)


def sample(kind, seed=0):
    return tone(440 + 1500 * seed, 31, 8000, 2) if kind == "audio" else noise_picture(seed)


def write_header(path, architecture, settings):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def wav(samples, rate=16000, data_bytes=None):
    """Of floats."""
    data = np.asarray(samples, "<f4").tobytes()
    format = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate % 2**32, 4, 32)
    length = struct.pack("<I", data_bytes or len(data))
    return b"RIFF" + struct.pack("<I", 36 + len(data)) + b"WAVE" + format + b"data" + length + data


def flac(stated_samples):
    """One frame of 4,096 equal samples, at 16 kHz."""

    def with_crc(data, polynomial, bits):
        crc = 0
        for bit in np.unpackbits(np.frombuffer(data, np.uint8)).tolist():
            crc = (crc << 1 ^ polynomial * (crc >> bits - 1 ^ bit)) % 2**bits
        return data + crc.to_bytes(bits // 8)

    info = struct.pack(">HH6xQ16x", 4096, 4096, 16000 << 44 | 15 << 36 | stated_samples)
    frame = with_crc(with_crc(b"\xff\xf8\xc5\x08\0", 0x07, 8) + b"\0\x10\0", 0x8005, 16)
    return b"fLaC\x80\0\0\x22" + info + frame


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_the_header_tells_what_libmtmd_does(kind, pair, projector):
    header, file = read_projector(pair(kind).projector), media(sample(kind))
    assert header.modalities == {file.kind}
    assert header.memory_bytes(None) > header.size_bytes == pair(kind).projector.stat().st_size
    chunk = projector(kind).lay_out(file).chunks[0]
    assert header.non_causal_cells(None) == (0 if chunk.causal else chunk.cells)


def test_only_a_projector_of_any_size_needs_more_memory_for_more_tokens(pair):
    flexible, fixed = (read_projector(pair(kind).projector) for kind in ("mrope", "gemma3"))
    assert flexible.memory_bytes(64) < flexible.memory_bytes(None) < flexible.memory_bytes(1024)
    assert fixed.memory_bytes(64) == fixed.memory_bytes(1024)


def test_what_is_no_whole_projector_is_refused(pair, tmp_path):
    with pytest.raises(LoadError, match="not an mmproj file"):
        read_projector(pair("gemma3").model)
    data, cut = pair("gemma3").projector.read_bytes(), tmp_path / "cut.gguf"
    cut.write_bytes(data[: len(data) // 2])
    with pytest.raises(LoadError, match="truncated"):
        read_projector(cut)
    cut.write_bytes(data[:-100])
    with pytest.raises(LoadError, match="cannot load"):
        LlamaProjector(Pair(pair("gemma3").model, cut).spec())


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma3", {"width": 96}, "96 wide, and those of tiny-gemma3.gguf are 64"),
        ("gemma3", {"projector_type": "deepseek4v"}, "type deepseek4v: it pads"),
        ("gemma3", {"projector_type": "hunyuanvl"}, "type hunyuanvl: it numbers"),
        ("audio", {"projector_type": "voxtral_rt"}, "type voxtral_rt: .* live stream"),
        ("audio", {"projector_type": "qwen3tts_spkenc"}, "reads a voice"),
    ],
)
def test_a_projector_that_cannot_work_is_refused(kind, changes, reason, pair, tmp_path):
    path = write_tiny_projector(tmp_path / "mmproj.gguf", kind, **changes)
    with pytest.raises(LoadError, match=reason):
        check_pair(path, pair(kind).model)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"n_deepstack_layers": 3}, "0 deepstack layers, and text.gguf takes 3"),
        ({"attention.causal": False}, "not causal"),
        ({"rope.dimension_sections": [6, 5, 5, 0], "attention.sliding_window": 32}, "M-RoPE"),
    ],
)
def test_a_model_that_cannot_work_is_refused(settings, reason, pair, tmp_path):
    path = write_header(tmp_path / "text.gguf", "qwen3vl", settings | {"embedding_length": WIDTH})
    with pytest.raises(LoadError, match=reason):
        check_pair(pair("mrope-hybrid").projector, path)


def test_a_vocabulary_without_the_projectors_tokens_is_refused(pair, tmp_path):
    path = write_tiny_projector(tmp_path / "mmproj.gguf", "tiles")
    with pytest.raises(LoadError, match="vocabulary lacks"):
        LlamaProjector(Pair(pair("audio").model, path).spec())


def test_a_build_without_libmtmd_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp.mtmd_cpp", None)
    with pytest.raises(LoadError, match="reinstall-package llama-cpp-python"):
        mtmd_library.__wrapped__()


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_layout_rows_and_positions_equal_libmtmds_own(kind, pair, projector):
    mtmd, file, start = mtmd_library(), media(sample(kind)), 37
    embeddings, expected = projector(kind).encode(file), []
    with (
        Model(pair(kind).model) as model,
        reference_chunks(model, pair(kind).projector, [file.data]) as (theirs, chunks),
    ):
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if text := mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t()):
                expected += text[:cells]
                continue
            ours, positions = next(embeddings), mtmd.mtmd_input_chunk_get_n_pos(chunk)
            expected.append(MediaChunk(ours.id, cells, positions, kind != "gemma3"))
            assert mtmd.mtmd_encode_chunk(theirs, chunk) == 0
            assert ours.rows.shape == (cells, WIDTH * (2 if kind == "mrope" else 1))
            rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(theirs), ours.rows.shape)
            np.testing.assert_array_equal(ours.rows, rows)
            if kind.startswith("mrope"):
                image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
                at = [mtmd.mtmd_image_tokens_get_decoder_pos(image, start, n) for n in range(cells)]
                moved = ours.grid + start * ours.grid_moves
                assert moved.T.tolist() == [[p.t, p.y, p.x, p.z] for p in at]
                assert (moved.dtype, cells, positions) == (np.int32, 48, 8)
            else:
                assert ours.grid is None
    assert next(embeddings, None) is None
    assert list(projector(kind).lay_out(file).parts) == expected


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_the_tiny_models_tell_files_apart(kind, pair):
    one, other = (reference_logits(pair(kind), "A", sample(kind, n), "?") for n in (0, 1))
    assert np.abs(one - other).max() > 0.5


@pytest.mark.parametrize("kind", ["mrope", "gemma3"])
@pytest.mark.parametrize("size", [(1, 1), (1, 20000), (20000, 1), (3, 299), (7, 9), (1999, 1001)])
def test_any_shape_is_encoded_as_it_was_laid_out(kind, size, projector):
    file = media(colour_picture(size=size))
    chunks = [(chunk.id, chunk.cells) for chunk in projector(kind).lay_out(file).chunks]
    assert [(one.id, len(one.rows)) for one in projector(kind).encode(file)] == chunks


def test_a_real_models_tiles_are_laid_out_as_by_libmtmd(vision_model, vision_projector):
    mtmd, data = mtmd_library(), noise_picture(size=(300, 100))
    layout = LlamaProjector(Pair(vision_model, vision_projector).spec()).lay_out(media(data))
    expected = []
    with (
        Model(vision_model) as model,
        reference_chunks(model, vision_projector, [data]) as (_, chunks),
    ):
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            text = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
            expected += text[:cells] if text else [-1] * cells
    assert [max(token, -1) for token in layout.tokens()] == expected
    assert len({chunk.id for chunk in layout.chunks}) == 9


def test_files_take_turns_while_others_are_laid_out(projector):
    ours, files = projector("audio"), [media(sample("audio", seed)) for seed in (0, 1)]
    alone = [[one.rows for one in ours.encode(file)] for file in files]
    with ThreadPoolExecutor(2) as pool:
        layouts = pool.map(ours.lay_out, files * 4)
        turns = [[one.rows for one in turn] for turn in zip(*map(ours.encode, files), strict=True)]
    np.testing.assert_array_equal(np.swapaxes(turns, 0, 1), alone)
    assert list(layouts) == [ours.lay_out(file) for file in files] * 4


def test_the_fingerprint_follows_contents_and_settings(pair, projector, tmp_path):
    def fingerprint(pair, **settings):
        return LlamaProjector(pair.spec(**settings)).fingerprint

    usual = projector("mrope").fingerprint
    assert fingerprint(write_tiny_pair(tmp_path, "mrope"), threads=2) == usual
    retrained = write_tiny_projector(tmp_path / "other.gguf", "mrope", seed=1)
    others = [fingerprint(Pair(pair("mrope").model, retrained))]
    others += [fingerprint(pair("mrope"), **{f"image_{end}_tokens": 16}) for end in ("min", "max")]
    assert len({usual, *others}) == 4


def test_token_settings_bound_an_image(pair):
    ours = LlamaProjector(pair("mrope").spec(image_min_tokens=9, image_max_tokens=16))
    files = (media(colour_picture(size=(side, side))) for side in (1, 500))
    assert [ours.lay_out(file).chunks[0].cells for file in files] == [9, 16]
    for settings in ({"image_max_tokens": 2**26}, {"image_min_tokens": 9, "image_max_tokens": 8}):
        with pytest.raises(OptionError, match="image_max_tokens"):
            LlamaProjector(pair("mrope").spec(**settings))


def test_a_non_causal_image_must_fit_in_a_micro_batch(pair, tmp_path):
    with pytest.raises(OptionError, match=r"n_ubatch \(8\), and has 16 tokens"):
        LlamaProjector(pair("gemma3").spec(noncausal_tokens=8))
    gemma4 = read_projector(
        write_tiny_projector(tmp_path / "mmproj.gguf", "gemma3", projector_type="gemma4v")
    )

    def limits(image_min_tokens=None, image_max_tokens=None, noncausal_tokens=512):
        return gemma4.token_limits(image_min_tokens, image_max_tokens, noncausal_tokens)

    assert limits(noncausal_tokens=512) == (-1, 512)
    assert limits(noncausal_tokens=2048) == (-1, -1)
    for name in ("image_min_tokens", "image_max_tokens"):
        with pytest.raises(OptionError, match=rf"lower {name} \(600\)"):
            limits(**{name: 600})


def test_a_file_of_too_many_tokens_is_refused(projector, monkeypatch):
    monkeypatch.setattr(projector_module, "MAX_FILE_TOKENS", 99)
    embeddings = projector("audio").encode(media(sample("audio")))
    with pytest.raises(BadMediaError, match="100 tokens, and the limit is 99"):
        next(embeddings)


SOUNDS = {
    "mp3": SILENT_MP3_FRAME * 20,
    "flac": flac(4096),
    "shortest": tone(seconds=0.1),
    "stereo": tone(rate=44100, channels=2),
    "streamed": wav(np.zeros(8000), data_bytes=2**32 - 1),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_sounds_of_each_format_are_heard(name, projector):
    [embedding] = projector("audio").encode(media(SOUNDS[name]))
    assert embedding.rows.shape == (50, WIDTH)


BAD_SOUNDS = {
    "one sample": (wav([0.5]), "must last from 0.1"),
    "no samples": (wav([]), "empty|damaged"),
    "weeks long": (flac(2**36 - 1), "must last from 0.1 to 1,800 s"),
    "no length": (flac(0), "does not state its length"),
    "slow": (wav(np.zeros(100), rate=1), "sample rate"),
    "nan": (wav([np.nan] * 8000), "not numbers"),
    "loud": (wav([1e30] * 8000), "out of range"),
    "cut": (tone()[:20], "WAV audio is damaged"),
    "only a tag": (b"ID3", "MP3 audio is damaged"),
    "picture": (colour_picture(), "not WAV, MP3 or FLAC"),
}


@pytest.mark.parametrize("name", BAD_SOUNDS)
def test_a_bad_sound_is_refused(name, projector):
    data, reason = BAD_SOUNDS[name]
    with pytest.raises(BadMediaError, match=reason):
        projector("audio").lay_out(MediaFile.of("audio", data))


def test_a_modality_that_the_projector_lacks_is_refused(projector):
    with pytest.raises(BadMediaError, match="no audio input"):
        projector("gemma3").lay_out(media(tone()))


def test_nothing_is_printed(pair, capfd):
    list(LlamaProjector(pair("mrope").spec()).encode(media(noise_picture())))
    assert capfd.readouterr() == ("", "")
