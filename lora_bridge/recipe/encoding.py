"""The encoding of a text file: a recipe, data or a chat template."""

import codecs


def detect_encoding(head: bytes) -> str:
    """A codec that also drops the byte-order mark, from the file's first bytes."""
    # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a byte-order mark, the zero half of an ASCII first character gives UTF-16 away.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(b"\0", 0, 2), "utf-8-sig")
