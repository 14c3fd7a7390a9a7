"""A node masks a job's secrets in all that it tells the head of an attempt, other than its values and files."""

import bisect
import html
import json
import os
import re
from collections.abc import Sequence
from urllib.parse import quote, quote_plus

from clusterctl.base.limits import SECRET_CHARACTERS
from clusterctl.protocol.stored import STDERR, STDOUT, Error

_MASK = b"***"
_NOTICE = b"clusterctl: *** stands for a --secret in what this task printed\n"
_CUT = "…".encode()
# Beside `...`, a beginning or an end of a secret is masked if it has one of these lengths.
_PART_BYTES = range(8, 241)


class Masker:
    """A secret is masked in each of its `_spellings`. So is each line of one that has several.

    So are its ends where a shortened repr shows them, as in `abcdefgh...stuvwxyz`.
    """

    def __init__(self, secrets: Sequence[str]) -> None:
        values = [secret.partition("=")[2] for secret in secrets]
        texts = [text for value in values for text in (value, *value.splitlines()) if len(text) >= SECRET_CHARACTERS]
        forms = {os.fsencode(form) for text in texts for form in _spellings(text)}
        reprs = {os.fsencode(form) for value in values for form in (value, repr(value)[1:-1])}
        starts = {form[:size] + b"..." for form in reprs for size in _PART_BYTES if size < len(form)}
        ends = {form[-size:] for form in reprs for size in _PART_BYTES if size < len(form)}
        self._forms = sorted({*forms, *starts, *(b"..." + end for end in ends)})
        self._longest = max(map(len, self._forms), default=0)
        self._whole = re.compile(_any_of(forms))
        self._shortened = rb"%b|(?:%b)(?:%b)?|\.\.\.(?:%b)" % tuple(map(_any_of, (forms, starts, ends, ends)))
        self._signs = {start[: _PART_BYTES[0]] for start in starts} | {end[-_PART_BYTES[0] :] for end in ends}
        self._held: dict[int, bytes] = {}
        self._has_changed_stdout = False

    def feed(self, stream: int, data: bytes) -> bytes:
        """Give the next part of a stream, less any end of it that may be the start of a secret."""
        data = self._held.pop(stream, b"") + data
        cut = self._safe_length(data)
        self._held[stream] = data[cut:]
        return self._masked_output(stream, data[:cut])

    def flush(self) -> dict[int, bytes]:
        """Give what has been held back of each stream. Stdout may be a result, so stderr says if it was changed."""
        held, self._held = self._held, {}
        ends = {stream: self._masked_output(stream, data) for stream, data in held.items() if data}
        if self._has_changed_stdout:
            ends[STDERR], self._has_changed_stdout = ends.get(STDERR, b"") + _NOTICE, False
        return ends

    def masked(self, data: bytes) -> bytes:
        return self._pattern(data).sub(_MASK, data)

    def text(self, text: str) -> str:
        """Mask a whole text, which loses its last characters if it was cut short in what may be a secret."""
        data = text.encode(errors="surrogatepass")
        if data.endswith(_CUT):
            data = data[: self._safe_length(data.removesuffix(_CUT))] + _CUT
        return self.masked(data).decode(errors="surrogatepass")

    def report(self, content: bytes) -> bytes:
        """Mask a test report. XML has endless ways to spell a text, so it is parsed and written anew. This blocks."""
        from xml.etree import ElementTree

        try:
            root = ElementTree.fromstring(content)
            for element in root.iter():
                element.text, element.tail = self.text(element.text or ""), self.text(element.tail or "")
                element.attrib = {name: self.text(value) for name, value in element.attrib.items()}
            return ElementTree.tostring(root, encoding="unicode").encode()
        except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
            # Nothing would be read from it, so all that is kept is a fault in the same place, to tell the user of.
            line, column = getattr(error, "position", (1, 0))
            return b"\n" * (line - 1) + b" " * column + b"?"

    def error(self, error: Error) -> Error:
        pickled = b"" if self._pattern(error.pickled).search(error.pickled) else error.pickled
        return error._replace(message=self.text(error.message), traceback=self.text(error.traceback), pickled=pickled)

    def _pattern(self, data: bytes) -> re.Pattern[bytes]:
        """Looking for shortened secrets is slow, so it is done only where there may be one."""
        if b"..." in data and any(sign in data for sign in self._signs):
            return re.compile(self._shortened)
        return self._whole

    def _safe_length(self, data: bytes) -> int:
        """Count the bytes before an end that may be the start of a secret."""
        starts = range(max(0, len(data) - self._longest + 1), len(data))
        cut = next((start for start in starts if self._begins_a_form(data[start:])), len(data))
        for match in self._pattern(data).finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        return cut

    def _begins_a_form(self, end: bytes) -> bool:
        following = bisect.bisect_right(self._forms, end)
        return following < len(self._forms) and self._forms[following].startswith(end)

    def _masked_output(self, stream: int, data: bytes) -> bytes:
        masked = self.masked(data)
        self._has_changed_stdout |= stream == STDOUT and masked != data
        return masked


def _any_of(forms: set[bytes]) -> bytes:
    """In reverse order, a form is tried before any that it begins with."""
    return b"|".join(map(re.escape, sorted(forms, reverse=True))) or b"(?!)"


def _spellings(text: str) -> list[str]:
    """Give a text as it is, and as Python, JSON, a URL and XML commonly write it."""
    data, markup = os.fsencode(text), html.escape(text, quote=False)
    # Within a text that has both kinds of quote, `repr` escapes the single ones.
    python = [repr(text)[1:-1], repr(text + '"')[1:-2], repr(data)[2:-1]]
    # pytest escapes a test's name with one of the two codecs, and may then show the repr of that.
    in_ascii = [ascii(text)[1:-1], ascii(text + '"')[1:-2], text.encode("unicode_escape").decode()]
    in_ascii += [repr(in_ascii[-1])[1:-1], data.decode("ascii", "backslashreplace")]
    in_json = [json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]]
    url = [quote(data), quote(data, safe=""), quote_plus(data)]
    # The last is what a parser makes of an attribute whose tabs and line ends were not escaped.
    xml = [markup, markup.replace('"', "&quot;"), html.escape(text), re.sub(r"\r\n|[\t\n\r]", " ", text)]
    return [text, *python, *in_ascii, *in_json, *url, *xml]
