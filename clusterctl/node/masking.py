"""A node masks a job's secrets in all that it tells the head of an attempt, other than its values and files."""

import os
import re
from collections.abc import Sequence

from clusterctl.base.limits import SECRET_CHARACTERS
from clusterctl.protocol.model import STDERR, STDOUT, Error

_MASK = b"***"
_NOTICE = b"clusterctl: *** stands for a --secret in what this task printed\n"
_CUT = "…".encode()


class Masker:
    """A secret is masked as it is and as Python's `repr` spells it. So is each line of one that has several."""

    def __init__(self, secrets: Sequence[str]) -> None:
        values = [secret.partition("=")[2] for secret in secrets]
        forms = {form for value in values for form in (value, repr(value)[1:-1], *value.splitlines())}
        self._forms = sorted((os.fsencode(form) for form in forms if len(form) >= SECRET_CHARACTERS), key=len)[::-1]
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)) or b"(?!)")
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
        return self._pattern.sub(_MASK, data)

    def text(self, text: str) -> str:
        """Mask a whole text, which loses its last characters if it was cut short in what may be a secret."""
        data = text.encode(errors="surrogatepass")
        if data.endswith(_CUT):
            data = data[: self._safe_length(data.removesuffix(_CUT))] + _CUT
        return self.masked(data).decode(errors="surrogatepass")

    def error(self, error: Error) -> Error:
        pickled = b"" if self._pattern.search(error.pickled) else error.pickled
        return error._replace(message=self.text(error.message), traceback=self.text(error.traceback), pickled=pickled)

    def _safe_length(self, data: bytes) -> int:
        """Count the bytes before an end that may be the start of a secret."""
        starts = range(max(0, len(data) - len(self._forms[0]) + 1), len(data)) if self._forms else ()
        unsure = (
            n for n in starts if any(len(form) > len(data) - n and form.startswith(data[n:]) for form in self._forms)
        )
        cut = next(unsure, len(data))
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        return cut

    def _masked_output(self, stream: int, data: bytes) -> bytes:
        masked = self.masked(data)
        self._has_changed_stdout |= stream == STDOUT and masked != data
        return masked
