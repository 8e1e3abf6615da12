"""A client's file as libmtmd's bitmap, which holds pixels or samples."""

from ctypes import POINTER, byref, c_float, c_uint8, cast

import numpy as np

from caravan.cluster.media import BadMediaError, MediaFile
from caravan.llama.library import mtmd_library
from caravan.llama.native import Native
from caravan.media.formats import check_file
from caravan.media.images import decode_image
from caravan.media.limits import MAX_AUDIO_S, MAX_SAMPLE_RATE, MIN_AUDIO_S, MIN_SAMPLE_RATE

_LOUDEST = 2.0**15  # some programs write floats on the scale of 16-bit samples


def read_bitmaps(projector: Native, file: MediaFile) -> tuple[Native, Native]:
    """Its bitmap, and an empty one of that size, which libmtmd lays out without preprocessing."""
    mtmd = mtmd_library()
    if file.kind == "image":
        pixels = np.ascontiguousarray(decode_image(file))
        height, width, _ = pixels.shape
        data = pixels.ctypes.data_as(POINTER(c_uint8))
        full = Native(mtmd.mtmd_bitmap_init(width, height, data), mtmd.mtmd_bitmap_free)
        empty = mtmd.mtmd_bitmap_init(width, height, None)
    else:
        full = _read_audio(projector, file)
        empty = mtmd.mtmd_bitmap_init_from_audio(mtmd.mtmd_bitmap_get_nx(full.pointer), None)
    return full, Native(empty, mtmd.mtmd_bitmap_free)


def _read_audio(projector: Native, file: MediaFile) -> Native:
    """libmtmd allocates the length that the header states, so that is checked first."""
    mtmd, name = mtmd_library(), check_file(file)
    damaged = BadMediaError(f"the {name} audio is damaged, or in an unsupported encoding")
    data = (c_uint8 * len(file.data)).from_buffer_copy(file.data)
    header, options = mtmd.mtmd_helper_media_meta(), mtmd.mtmd_helper_init_opt_default()
    failed = mtmd.mtmd_helper_get_media_meta(data, len(data), options, byref(header))
    if failed or header.type != mtmd.MTMD_HELPER_MEDIA_TYPE_AUDIO:
        raise damaged
    if not MIN_SAMPLE_RATE <= header.sample_rate <= MAX_SAMPLE_RATE:
        limits = f"from {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz"
        raise BadMediaError(f"the audio's sample rate must be {limits}")
    if header.duration <= 0:
        raise BadMediaError(f"the {name} audio is empty, or its header does not state its length")
    if not MIN_AUDIO_S <= header.duration <= MAX_AUDIO_S:
        limits = f"from {MIN_AUDIO_S} to {MAX_AUDIO_S:,} s"
        raise BadMediaError(f"the audio lasts {header.duration:,.2f} s, and must last {limits}")
    pointer = mtmd.mtmd_helper_bitmap_init_from_buf(projector.pointer, data, len(data), False)
    if not pointer:
        raise damaged
    bitmap = Native(pointer, mtmd.mtmd_bitmap_free)
    floats = cast(mtmd.mtmd_bitmap_get_data(pointer), POINTER(c_float))
    samples = np.ctypeslib.as_array(floats, (mtmd.mtmd_bitmap_get_nx(pointer),))
    if not -_LOUDEST <= samples.min() <= samples.max() <= _LOUDEST:  # a NaN fails this too
        raise BadMediaError("the audio has samples that are out of range, or not numbers")
    return bitmap
