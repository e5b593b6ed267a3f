"""Reading training data: plain text, or records in JSON or JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minimoment.core.errors import InputError, nearest, some_of
from minimoment.tools.nesting import TOO_DEEP, check_nesting
from minimoment.tools.text import line_at, read_text


class Segment(NamedTuple):
    """A stretch of text, and whether the loss is taken on it."""

    text: str
    scored: bool


#: Running text is one scored segment. A dialogue alternates prompts and scored answers.
Document = tuple[Segment, ...]

_LARGEST = 4 << 30
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
# A byte-order mark is left in the middle of a file when marked files are joined.
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()

_DIALOGUES = ("messages", "conversations")
_QUESTIONS = ("instruction", "prompt", "question")
_ANSWERS = ("output", "response", "completion", "answer")
_SPEAKERS = {
    "system": "System",
    "developer": "System",
    "user": "User",
    "human": "User",
    "assistant": "Assistant",
    "gpt": "Assistant",
    "model": "Assistant",
    "function_call": "Assistant",
    "tool": "Tool",
    "function": "Tool",
    "observation": "Tool",
}


class _RecordError(Exception):
    """A fault in one record. The reader adds the file and the line."""


def builtin_documents() -> list[Document]:
    """Python's language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    # Topics quote each other, and a paragraph must not be both trained on and held out.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return [(Segment("\n\n".join(paragraphs), True),)]


def read_documents(path: str | Path) -> list[Document]:
    """A document for each record of a file, or one for a whole text. Empty ones are left out."""
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{path}: {suffix} tables are not read. Convert it to JSON Lines, for example with "
            "pandas: table.to_json('data.jsonl', orient='records', lines=True)."
        )
    if os.path.isfile(file := os.path.expanduser(path)) and os.path.getsize(file) > _LARGEST:
        raise InputError(f"{path} is above the limit of {_LARGEST >> 30} GiB. Use a part of it.")
    text = read_text(path)
    documents: list[Document] = []
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        for position, record in _records(text, path):
            try:
                documents += _documents(record)
            except _RecordError as error:
                raise InputError(f"{path}, line {line_at(text, position)}: {error}") from None
    else:
        documents.append((Segment(text.strip(), True),))
    documents = [each for each in documents if any(s.scored and s.text.strip() for s in each)]
    if not documents:
        raise InputError(f"{path} holds no text or answers to train on.")
    return documents


def _records(text: str, path: str | Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level array, with its position."""

    def skip(position: int) -> int:
        return _BLANK.match(text, position).end()  # type: ignore[union-attr]

    at, in_array = skip(0), False
    try:
        while at < len(text) or in_array:
            if not in_array and text.startswith("[", at) and not _is_dialogue(text, at):
                at, in_array = skip(at + 1), True
            elif in_array and text.startswith("]", at):
                at, in_array = skip(at + 1), False
            else:
                record, end = _DECODER.raw_decode(text, at)
                check_nesting(record)
                yield at, record
                at = skip(end)
                if text.startswith(",", at):
                    at = skip(at + 1)
                elif in_array and not text.startswith("]", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    except json.JSONDecodeError as error:
        start = line_at(text, at)
        within = f" in the record that starts on line {start}" if start != error.lineno else ""
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON{within}: {cause}, "
            f"at {repr(found) if found else 'the end of the line'}."
        ) from None
    except (RecursionError, ValueError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else "has a number too long to read"
        raise InputError(f"{path}, line {line_at(text, at)}: the record {cause}.") from None


def _is_dialogue(text: str, at: int) -> bool:
    """Whether the array at a position is one conversation, not a list of records."""
    return bool(re.match(r'\[\s*\{\s*"(role|from)"\s*:', text[at : at + 200]))


def _documents(record: Any) -> list[Document]:
    if isinstance(record, str):
        return [(Segment(_text(record, "the record"), True),)]
    if isinstance(record, list):
        return [_dialogue(_turns(record, "the record"))]
    if not isinstance(record, dict):
        raise _RecordError(f"a record must be an object or a string, not {_show(record)}.")
    fields = _fields(record)
    dialogue, question, answer = (
        next((key for key in keys if key in fields), None)
        for keys in (_DIALOGUES, _QUESTIONS, _ANSWERS)
    )
    system = [("System", _text(fields["system"], '"system"'))] if fields.get("system") else []
    if dialogue:
        return [_dialogue(system + _turns(fields[dialogue], f'"{dialogue}"'))]
    if answer and (question or "input" in fields):
        if question and isinstance(fields[question], list):
            turns = [turn for key in (question, answer) for turn in _turns(fields[key], f'"{key}"')]
            return [_dialogue(system + turns)]
        parts = (_text(fields[k], f'"{k}"') for k in (question, "input", "context") if k in fields)
        turns = [
            ("User", "\n\n".join(filter(None, parts))),
            ("Assistant", _text(fields[answer], f'"{answer}"')),
        ]
        return [_dialogue(system + _history(fields.get("history", [])) + turns)]
    if "text" in fields:
        return [(Segment(_text(fields["text"], '"text"'), True),)]
    if question:
        raise _RecordError(f'the record has "{question}" but no answer. Give it an "output".')
    return _wrapped(record)


def _wrapped(record: dict[str, Any]) -> list[Document]:
    """The records of an object such as {"data": [...]}."""
    lists = [
        key
        for key, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) != 1:
        found = some_of(map(_show, _fields(record))) or "no fields with a value"
        raise _RecordError(
            f'the record has {found}. It needs "text", or "instruction" and "output", or '
            '"prompt" and "completion", or "messages".'
        )
    documents = []
    for number, inner in enumerate(record[lists[0]], 1):
        try:
            documents += _documents(inner)
        except _RecordError as error:
            raise _RecordError(f"item {number} of {_show(lists[0])}: {error}") from None
    return documents


def _turns(messages: Any, what: str) -> list[tuple[str, str]]:
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise _RecordError(
            f'{what} must be a list of objects with "role" and "content", not {_show(messages)}.'
        )
    turns = []
    for number, message in enumerate(map(_fields, messages), 1):
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        if content is None and "tool_calls" in message:
            content = json.dumps(message["tool_calls"])
        if role is None or content is None:
            raise _RecordError(f'message {number} needs a "role" and a "content".')
        speaker = _SPEAKERS.get(str(role).strip().lower())
        if speaker is None:
            hint = nearest(str(role)[:40], _SPEAKERS)
            raise _RecordError(f"message {number} has the role {_show(role)}. {hint}")
        if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
            content = "\n".join(_text(part["text"], f"message {number}") for part in content)
        turns.append((speaker, _text(content, f"message {number}")))
    return turns


def _history(pairs: Any) -> list[tuple[str, str]]:
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise _RecordError(f'"history" must be a list of [question, answer], not {_show(pairs)}.')
    return [
        (speaker, _text(text, '"history"'))
        for pair in pairs
        for speaker, text in zip(("User", "Assistant"), pair, strict=True)
    ]


def _dialogue(turns: list[tuple[str, str]]) -> Document:
    segments, prompt = [], ""
    for speaker, text in turns:
        if speaker == "Assistant":
            segments += [Segment(f"{prompt}Assistant:\n", False), Segment(text, True)]
            prompt = "\n"
        else:
            prompt += f"{speaker}:\n{text}\n\n"
    if not segments:
        raise _RecordError("no message is the assistant's, so there is no answer to learn.")
    return tuple(segments)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """A record's fields by lower-case name. Exports write null for a field that a record lacks."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool | int | float) and value == value:
        return json.dumps(value)
    if not isinstance(value, str):
        raise _RecordError(f"{what} must be text, not {_show(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(value[error.start])
        raise _RecordError(f"{what} holds {half}, which is half a character. Remove it.") from None
    return value


def _show(value: Any) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    return shown if len(shown) <= 40 else f"{shown[:37]}..."
