"""The one place where a user's file becomes text, and where a user's text becomes bytes again.

A table, or a list with Windows' line ends, may be in Windows-1252, which takes chardet. Other lists, ignore files and
hostfiles are Unicode, and the standard library reads them without chardet's slow start.
"""

import json
import re

WINDOWS = "cp1252"
UNMARKED = ("utf-16-le", "utf-16-be")

_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", *UNMARKED, WINDOWS)
# A header such as `BMI` or `MZ` would pass for the mark of an image or a program. Two bytes keep UTF-16 aligned.
_FIRST_LETTERS = re.compile(rb"\A[A-Za-z]{2}")
# These surrogates have no encoding. The others stand for the bytes of a file name that is not UTF-8.
_UNENCODABLE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


def decode_unicode(data: bytes, errors: str) -> tuple[str, str]:
    """Return the text of UTF-8, UTF-16 or UTF-32, and its encoding. `errors` is as for `bytes.decode`."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, errors), encoding


def decode_any(data: bytes) -> tuple[str, str]:
    """Return the text of a file that may also be Windows-1252, and its encoding, or raise `UnicodeDecodeError`."""
    import chardet  # It takes a tenth of a second to load, and hosts do not have it.

    sample = _FIRST_LETTERS.sub(b"", data)
    found = chardet.detect(
        sample, max_bytes=len(data) + 1, include_encodings=_CANDIDATES, no_match_encoding=WINDOWS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # It names none for text with control characters.
    return data.decode(encoding), encoding


def encodable(text: str) -> str:
    """Spell out as `\\ud800` each character that UTF-8 with `surrogateescape` cannot write."""
    if text.isascii():
        return text
    return _UNENCODABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def encode(text: str) -> bytes:
    """Return the text as UTF-8, in which a file name that is not UTF-8 gets its own bytes back."""
    return encodable(text).encode(errors="surrogateescape")
