from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.node.masking import Masker


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from([b"a", b"b", b"ab", b"abab", b"ba", b"c", b"\n"]), max_size=20))
def test_however_output_is_cut_into_pieces_it_is_masked_as_a_whole(pieces):
    masker = Masker(["A=abab", "B=ababc", "C=bacb"])
    fed = b"".join(masker.feed(1, piece) for piece in pieces) + masker.flush().get(1, b"")
    assert fed == masker.masked(b"".join(pieces))
    assert b"abab" not in fed


def test_each_line_of_a_key_is_masked_and_so_is_its_repr():
    key = "first line\nse'cond\\line"
    masker = Masker([f"KEY={key}"])
    assert masker.text(f"{key!r} and se'cond\\line") == '"***" and ***'


def test_only_what_could_begin_a_secret_is_held_back():
    assert Masker(["A=hunter2"]).feed(1, b"loss 0.2 hun") == b"loss 0.2 "
