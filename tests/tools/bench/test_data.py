"""From a user's file to batches."""

import gzip
import json

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.bench.batches import IGNORED, Tokenizer, make_batches
from minimoment.tools.bench.data import Segment, builtin_documents, read_documents
from minimoment.tools.text import read_text

EXCHANGE = (Segment("User:\nAdd\n\n2, 2\n\nAssistant:\n", False), Segment("4", True))
ASK, ANSWER = {"role": "user", "content": "Add\n\n2, 2"}, {"role": "assistant", "content": "4"}
CHARACTERS = Tokenizer(lambda text: [ord(c) for c in text], start=(1,), end=(2,))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.json"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_any_unicode_file_reads_alike(write, encoding, ending):
    text = "café au lait\n语言 🙂 and more\n"
    assert read_text(write(text.replace("\n", ending).encode(encoding))) == text


@pytest.mark.parametrize("content", [bytes(range(256)), gzip.compress(b"text", mtime=0)])
def test_what_is_not_text_is_refused(write, content):
    with pytest.raises(InputError, match=r"data\.json"):
        read_documents(write(content))


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
    with pytest.raises(InputError, match="absent does not exist"):
        read_text(tmp_path / "absent")


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add", "input": "2, 2", "output": "4"},
        {"instruction": "Add", "input": "2, 2", "output": 4, "text": "ignored", "system": None},
        {"Instruction": "Add", "Context": "2, 2", "Response": "4"},
        {"instruction": "Add\n\n2, 2", "input": None, "output": "4", "history": []},
        {"input": "Add\n\n2, 2", "output": "4"},
        {"prompt": "Add\n\n2, 2", "completion": "4"},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"messages": [ASK, ANSWER, ASK]},
        {"messages": [ASK, {"role": "assistant", "content": [{"type": "text", "text": "4"}]}]},
        {"conversations": [{"from": "human", "value": "Add\n\n2, 2"}, {"from": "gpt", "value": 4}]},
        {"version": 1, "data": [{"messages": [ASK, ANSWER]}]},
        [ASK, ANSWER],
    ],
)
def test_each_kind_of_record_gives_the_same_exchange(write, record):
    line = json.dumps(record)
    for content in (
        json.dumps([record, record], indent=2),
        f"{line}\n\n{line}",
        f"\ufeff{line}\n\ufeff{line}\n",
    ):
        assert read_documents(write(content)) == [EXCHANGE, EXCHANGE]


def test_system_prompts_and_history_come_first(write):
    record = {"system": "Be brief", "history": [["Hi", "Hello"]], "prompt": "Bye", "output": "Bye"}
    assert read_documents(write(json.dumps(record))) == [
        (
            Segment("System:\nBe brief\n\nUser:\nHi\n\nAssistant:\n", False),
            Segment("Hello", True),
            Segment("\nUser:\nBye\n\nAssistant:\n", False),
            Segment("Bye", True),
        )
    ]


def test_running_text(write):
    one = [(Segment("a\u2028b", True),)]
    assert read_documents(write('{"text": "a\u2028b"}\n{"text": " "}', "misnamed.txt")) == one
    assert read_documents(write('["a\u2028b"]')) == one
    assert read_documents(write("[1] A note\n", "notes.txt")) == [(Segment("[1] A note", True),)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no text"),
        ("[]", "holds no text"),
        ('{"text": "a"}\n{"text": b}', "line 2, column 10: not valid JSON: .* at 'b}'"),
        ('{"text": "a"\n{"text": "b"}', "line 2, .* starts on line 1"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2, column 1: .*Expecting ','"),
        ('[{"text": "a"},\n', "line 2, column 1: not valid JSON"),
        ('[{"text": "a"},\n\n{"body": "b"}]', 'line 3: the record has "body". It needs "text"'),
        ('{"text": "a"}\n{"instruction": "b"}', 'line 2: .* "instruction" but no answer'),
        ('{"text": ["a"]}', 'line 1: "text" must be text'),
        ('{"prompt": "a", "output": NaN}', '"output" must be text, not NaN'),
        ('{"text": "\\ud83d"}', "half a character"),
        ("[null]", "must be an object or a string, not null"),
        ('{"data": [{"text": "a"}, 3]}', 'item 2 of "data"'),
        ('{"messages": "hi"}', '"messages" must be a list'),
        ('{"messages": [{"role": "user"}]}', 'message 1 needs a "role" and a "content"'),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean assistant"),
        (json.dumps({"messages": [ASK]}), "no answer to learn"),
        ('{"prompt": "a", "output": "b", "history": ["c"]}', '"history" must be'),
    ],
)
def test_bad_data_is_refused_with_its_line(write, content, message):
    with pytest.raises(InputError, match=message):
        read_documents(write(content))


def test_tables_are_not_mistaken_for_text(write):
    with pytest.raises(InputError, match="Convert it to JSON Lines"):
        read_documents(write("instruction,output\na,b", "data.csv"))


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.inputs.tolist()]


def test_the_held_out_set_is_fixed_and_never_trained_on():
    documents = builtin_documents()
    one, other, again = (
        make_batches(documents, CHARACTERS, steps=n, batch_size=4, sequence_length=32, seed=seed)
        for n, seed in ((20, 0), (200, 1), (20, 0))
    )
    assert rows(one.held_out) == rows(other.held_out)
    assert not set(rows(other.held_out)) & set(rows(other.training))
    assert rows(one.training) == rows(again.training) != rows(other.training[:20])
    assert [batch.inputs.shape for batch in one.training] == [(4, 32)] * 20
    assert one.training[0].inputs[:, 1:].equal(one.training[0].targets[:, :-1])


def test_only_answers_are_scored_and_a_long_prompt_leaves_them_room():
    documents = [(Segment("q" * n, False), Segment(f"<{n:03}>", True)) for n in (1, 3, 500)] * 2
    batches = make_batches(documents, CHARACTERS, steps=3, batch_size=2, sequence_length=16)
    scored = {
        "".join(chr(token) for token in row if token != IGNORED)
        for batch in batches.training + batches.held_out
        for row in batch.targets.tolist()
    }
    assert scored == {"<001>\x02", "<003>\x02", "<500>\x02"}
    assert not set(rows(batches.held_out)) & set(rows(batches.training))  # Despite the repeats.
    assert rows(batches.held_out)[0][:2] == (1, ord("q"))


def test_too_little_data_is_refused():
    with pytest.raises(InputError, match="lower --sequence_length"):
        make_batches([(Segment("hi", True),)], CHARACTERS, steps=1, batch_size=1, sequence_length=8)
