"""Showing what a private cluster's tasks print, as if they were the caller's own processes."""

import codecs
import contextlib
import sys

from clusterctl.protocol.node import Printed


class OutputEcho:
    def __init__(self) -> None:
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (1, 2)}

    def show(self, printed: Printed) -> None:
        file = sys.stdout if printed.stream == 1 else sys.stderr
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The caller may have closed it, or have none.
            file.write(self._decoders[printed.stream].decode(printed.data))
            file.flush()
