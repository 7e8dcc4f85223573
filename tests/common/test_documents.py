import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from sweepfit.common.documents import Document
from sweepfit.common.errors import InputError

ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    sizes: list[float] = []


class Shelf(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cards: list[dict]


def read_cards(path):
    document = Document(path)
    cards = document.validate(Shelf, document.data).cards
    return [document.validate(Card, card, ["cards", index]) for index, card in enumerate(cards)]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "shelf.yaml"

    def write(text, encoding="utf-8"):
        path.write_text(text, encoding=encoding)
        return path

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cards:\n  - name: a\n  - nme: b\n", r"line 3: unknown key 'nme'. Did you mean name\?"),
        ("cards:\n  - name: a\n    sizes:\n      - 1\n      - big\n", "line 5: sizes should be a number"),
        ("cards:\n  - name: a\n  - sizes: []\n", "line 3: name is missing"),
        ("cards: []\ncards: []\n", "line 2: cards is given twice"),
        ("cards:\n\t- name: a\n", "line 2: .*never tabs"),
        ('{\n\t"cards": [\n\t\t{"name": []}\n\t]\n}', "line 3: name should be a valid string"),
        ("cards: []\n---\ncards: []\n", "line 3: a second document"),
        ("```yaml\ncards: []\n```\n", "line 1: .*Remove the ```"),
        ("cards:\n- name:\xa0a\n  sizes: []\n", "line 3: .*non-breaking spaces"),
        ("- 1\n", "line 1: should be a set of keys and values"),
        ("# nothing\n", "is empty"),
        ("cards: \x00", "control characters"),
        ("cards: &a [*a]", "holds itself"),
        ("cards: *a", "line 1: .*undefined alias"),
        ("[" * 40 + "]" * 40, "nested over 30"),
        ("[" * 500_000, "nest(ed|ing)"),
        pytest.param(ALIAS_BOMB, "100,000 values", marks=pytest.mark.slow),
        ("#" * 1_000_001, "limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named_in_one_line(save, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read_cards(save(text))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_they_were_meant(save, encoding):
    text = "cards:\r\n- &a {name: 0.30, sizes: [1e3, 010, 0.50]}\r\n- {<<: *a, name: no}\r\n---\r\n"
    cards = read_cards(save(text, encoding))
    assert [(card.name, card.sizes) for card in cards] == [("0.30", [1000, 10, 0.5]), ("no", [1000, 10, 0.5])]


def test_tabs_between_values_and_an_anchor_defined_again(save):
    assert Document(save("a:\t&x 1\t# one\nb: *x\nc: &x 2\nd: *x\n")).data == {"a": 1, "b": 1, "c": 2, "d": 2}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.text(st.characters(categories="LNPS")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc 1", max_size=4), inner, max_size=3),
    max_leaves=10,
)


@pytest.mark.slow
@given(VALUES)
def test_json_reads_back(save, value):
    assert Document(save(json.dumps([value], indent="\t"))).data == [value]


@pytest.mark.slow
@given(st.text("ab:-[]{},&*!<?|>'\"#% \n\t1.\\u", max_size=30))
def test_any_text_is_read_or_refused(save, text):
    try:
        assert isinstance(read_cards(save(text)), list)
    except InputError as error:
        assert "\n" not in str(error)
