"""Text as editors, shells and Windows save it."""

import codecs


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins so. It takes away a byte order mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
