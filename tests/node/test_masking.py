import html
import json
from urllib.parse import quote, urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import pytest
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


SECRET = "pa&ss<wörd]]>'1\" \\/\tend"


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: json.dumps({"url": text}),
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: repr(text.encode()),
        lambda text: urlencode({"key": text}),
        lambda text: quote(text, safe=""),
        html.escape,
    ],
)
def test_a_secret_is_masked_in_output_that_has_escaped_it(spell):
    masker, data = Masker([f"KEY={SECRET}"]), spell(SECRET).encode()
    fed = b"".join(masker.feed(2, bytes([byte])) for byte in data) + masker.flush().get(2, b"")
    assert fed.decode() == spell("MASK").replace("MASK", "***")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize(
    "body",
    [
        f"<a m={quoteattr(SECRET)}/>",
        f"<a m={quoteattr(SECRET).replace('&#9;', chr(9))}/>",
        f"<a>{escape(SECRET)}</a>",
        f"<a><b/>{escape(repr(SECRET)[1:-1])}</a>",
        f"<a>{''.join(f'&#x00{ord(each):X};' for each in SECRET)}</a>",
        f"<a><![CDATA[{SECRET.replace(']]>', ']]]]><![CDATA[>')}]]></a>",
        f"<a>p<!-- {escape(SECRET)} -->{escape(SECRET[1:])}</a>",
        f"<!DOCTYPE a [<!ENTITY start 'pa'>]><a>&start;{escape(SECRET[2:])}</a>",
    ],
)
def test_a_secret_is_masked_in_a_report_however_xml_spells_it(body, encoding):
    masked = Masker([f"KEY={SECRET}"]).report(f'<?xml version="1.0" encoding="{encoding}"?>{body}'.encode(encoding))
    root = ElementTree.fromstring(masked)
    assert root.get("m", "".join(root.itertext())) == "***" and b"end" not in masked


def test_a_report_that_is_not_xml_keeps_only_the_place_of_its_fault():
    broken = b"<a>\n&#104;unter2 & more</a>"
    masked, places = Masker(["KEY=hunter2"]).report(broken), []
    for content in broken, masked:
        with pytest.raises(ElementTree.ParseError) as caught:
            ElementTree.fromstring(content)
        places.append(caught.value.position)
    assert places[0] == places[1] and b"unter" not in masked


def test_a_secret_is_masked_as_pytest_spells_it_in_a_name():
    for spelled in ascii(SECRET)[1:-1], SECRET.encode("unicode_escape").decode():
        assert Masker([f"KEY={SECRET}"]).text(f"test[{spelled}]") == "test[***]"


@pytest.mark.parametrize("shown", ["ghp_abcdefgh...xyz0123456789", "ghp_abcdefgh...", "...xyz0123456789"])
def test_the_ends_that_a_shortened_repr_shows_are_masked(shown):
    masker, data = Masker(["KEY=ghp_abcdefghijklmnopqrstuvwxyz0123456789"]), f"'{shown}' ghp_... ok".encode()
    fed = b"".join(masker.feed(2, bytes([byte])) for byte in data) + masker.flush().get(2, b"")
    assert fed == masker.masked(data) == b"'***' ghp_... ok"
