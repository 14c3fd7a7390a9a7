from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli.views.lines import last_lines
from clusterctl.cli.views.output import Prefixer
from clusterctl.protocol.client import OutputPiece
from tests.cli.making import REPEATABLE

PIECES = st.lists(st.text("ab\n", min_size=1, max_size=6)).map(
    lambda texts: [OutputPiece(0, 0, 0, 0, 1, text.encode()) for text in texts]
)


def lines_of(pieces):
    return b"".join(piece.data for piece in pieces).splitlines(keepends=True)


@REPEATABLE
@given(PIECES, st.integers(0, 8))
def test_the_tail_does_not_depend_on_where_the_pieces_end(pieces, count):
    assert lines_of(last_lines(pieces, count)) == lines_of(pieces)[::-1][:count][::-1]


@REPEATABLE
@given(PIECES)
def test_every_line_gets_one_prefix(pieces):
    written = []
    Prefixer(lambda _, data: written.append(data)).add_all(pieces, "7.1")
    assert b"".join(written).splitlines() == [b"7.1\t" + line.rstrip(b"\n") for line in lines_of(pieces)]


def test_a_line_that_is_redrawn_counts_once_in_its_last_version():
    chunks = [b"one\r\n", b"\r10%", b"\r5", b"0%\r", b"90%\r", b"\n", b"a\rb"]
    pieces = [OutputPiece(0, 1, 1, part, 2, data) for part, data in enumerate(chunks)]
    assert b"".join(piece.data for piece in last_lines(pieces, 3)) == b"one\r\n90%\r\nb"
