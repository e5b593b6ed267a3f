"""Read the `--data` of `minimoment compare`: plain text, or records in JSON or JSON Lines."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minimoment.core.errors import InputError, choices_hint, some_of
from minimoment.tools.nesting import TOO_DEEP, check_nesting
from minimoment.tools.text import line_at, read_text


class Segment(NamedTuple):
    """A piece of text. Only `scored` text takes part in the loss."""

    text: str
    scored: bool


#: Running text is one scored segment. A dialogue alternates prompts and scored answers.
Document = tuple[Segment, ...]

_MAX_FILE_BYTES = 4 << 30
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
# Byte-order marks count as white space, because concatenated files have them in the middle.
_WHITESPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()

_DIALOGUE_KEYS = ("messages", "conversations")
_QUESTION_KEYS = ("instruction", "prompt", "question")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
#: The label in the training text for each role that data sets use.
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


class _Turn(NamedTuple):
    speaker: str
    text: str


class _RecordError(Exception):
    """A fault in one record. `read_documents` adds the file and the line to the message."""


def builtin_documents() -> list[Document]:
    """Python's language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    # Topics quote each other, and a paragraph must not be both trained on and held out.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return [(Segment("\n\n".join(paragraphs), scored=True),)]


def read_documents(path: str | Path) -> list[Document]:
    """Read a document from each JSON record, or one from a text file. Empty ones are left out."""
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{path}: {suffix} tables are not read. Convert it to JSON Lines, for example with "
            "pandas: table.to_json('data.jsonl', orient='records', lines=True)."
        )
    file = os.path.expanduser(path)
    if os.path.isfile(file) and os.path.getsize(file) > _MAX_FILE_BYTES:
        raise InputError(
            f"{path} is above the limit of {_MAX_FILE_BYTES >> 30} GiB. Use a part of it."
        )
    text = read_text(path)
    documents: list[Document] = []
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        for position, record in _json_records(text, path):
            try:
                documents += _record_documents(record)
            except _RecordError as error:
                raise InputError(f"{path}, line {line_at(text, position)}: {error}") from None
    else:
        documents.append((Segment(text.strip(), scored=True),))
    documents = [document for document in documents if _has_scored_text(document)]
    if not documents:
        raise InputError(f"{path} holds no text or answers to train on.")
    return documents


def _has_scored_text(document: Document) -> bool:
    return any(segment.scored and segment.text.strip() for segment in document)


def _json_records(text: str, path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield (position, record) for each top-level value, or each item of a top-level array."""

    def skip_whitespace(start: int) -> int:
        return _WHITESPACE.match(text, start).end()  # type: ignore[union-attr]

    position, in_array = skip_whitespace(0), False
    try:
        while position < len(text) or in_array:
            if not in_array and _starts_array_of_records(text, position):
                position, in_array = skip_whitespace(position + 1), True
            elif in_array and text.startswith("]", position):
                position, in_array = skip_whitespace(position + 1), False
            else:
                record, end = _DECODER.raw_decode(text, position)
                check_nesting(record)
                yield position, record
                position = skip_whitespace(end)
                if text.startswith(",", position):
                    position = skip_whitespace(position + 1)
                elif in_array and not text.startswith("]", position):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
    except json.JSONDecodeError as error:
        raise _syntax_error(error, path, text, record_line=line_at(text, position)) from None
    except (RecursionError, ValueError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else "has a number too long to read"
        raise InputError(f"{path}, line {line_at(text, position)}: the record {cause}.") from None


def _starts_array_of_records(text: str, position: int) -> bool:
    """An array of messages does not count, because it is a single record: one conversation."""
    if not text.startswith("[", position):
        return False
    return not re.match(r'\[\s*\{\s*"(role|from)"\s*:', text[position : position + 200])


def _syntax_error(
    error: json.JSONDecodeError, path: str | Path, text: str, record_line: int
) -> InputError:
    context = ""
    if record_line != error.lineno:
        context = f" in the record that starts on line {record_line}"
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    excerpt, _, _ = text[error.pos : error.pos + 20].partition("\n")
    return InputError(
        f"{path}, line {error.lineno}, column {error.colno}: not valid JSON{context}: {cause}, "
        f"at {repr(excerpt) if excerpt else 'the end of the line'}."
    )


def _record_documents(record: Any) -> list[Document]:
    """Recognise a record's format. It gives one document, unless it wraps other records."""
    if isinstance(record, str):
        return [(Segment(_as_text(record, "the record"), scored=True),)]
    if isinstance(record, list):
        return [_dialogue(_message_turns(record, "the record"))]
    if not isinstance(record, dict):
        raise _RecordError(f"a record must be an object or a string, not {_excerpt(record)}.")

    fields = _fields(record)
    dialogue_key = _first_key(fields, _DIALOGUE_KEYS)
    question_key = _first_key(fields, _QUESTION_KEYS)
    answer_key = _first_key(fields, _ANSWER_KEYS)
    system = []
    if fields.get("system"):
        system.append(_Turn("System", _as_text(fields["system"], '"system"')))
    if dialogue_key:
        return [_dialogue(system + _message_turns(fields[dialogue_key], f'"{dialogue_key}"'))]
    if answer_key and (question_key or "input" in fields):
        return [_dialogue(system + _instruction_turns(fields, question_key, answer_key))]
    if "text" in fields:
        return [(Segment(_as_text(fields["text"], '"text"'), scored=True),)]
    if question_key:
        raise _RecordError(f'the record has "{question_key}" but no answer. Give it an "output".')
    return _wrapped_documents(record)


def _first_key(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in fields), None)


def _wrapped_documents(record: dict[str, Any]) -> list[Document]:
    """Read the records inside an object such as {"data": [...]}."""
    list_keys = [
        key
        for key, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(list_keys) != 1:
        field_names = some_of(_excerpt(key) for key in _fields(record)) or "no fields with a value"
        raise _RecordError(
            f'the record has {field_names}. It needs "text", or "instruction" and "output", or '
            '"prompt" and "completion", or "messages".'
        )
    (key,) = list_keys
    documents = []
    for number, inner in enumerate(record[key], start=1):
        try:
            documents += _record_documents(inner)
        except _RecordError as error:
            raise _RecordError(f"item {number} of {_excerpt(key)}: {error}") from None
    return documents


def _instruction_turns(
    fields: dict[str, Any], question_key: str | None, answer_key: str
) -> list[_Turn]:
    """Read a question and its answer. Both are text, or both are lists of messages."""
    if question_key and isinstance(fields[question_key], list):
        question_turns = _message_turns(fields[question_key], f'"{question_key}"')
        return question_turns + _message_turns(fields[answer_key], f'"{answer_key}"')
    prompt_keys = [key for key in (question_key, "input", "context") if key and key in fields]
    prompt_parts = [_as_text(fields[key], f'"{key}"') for key in prompt_keys]
    prompt = "\n\n".join(part for part in prompt_parts if part)
    answer = _as_text(fields[answer_key], f'"{answer_key}"')
    history = _history_turns(fields.get("history", []))
    return [*history, _Turn("User", prompt), _Turn("Assistant", answer)]


def _message_turns(messages: Any, label: str) -> list[_Turn]:
    """Read a list of chat messages. `label` names the list in an error."""
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise _RecordError(
            f'{label} must be a list of objects with "role" and "content", '
            f"not {_excerpt(messages)}."
        )
    return [
        _message_turn(_fields(message), label=f"message {number}")
        for number, message in enumerate(messages, start=1)
    ]


def _message_turn(message: dict[str, Any], label: str) -> _Turn:
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    if content is None and "tool_calls" in message:
        content = json.dumps(message["tool_calls"])
    if role is None or content is None:
        raise _RecordError(f'{label} needs a "role" and a "content".')
    speaker = _SPEAKERS.get(str(role).strip().lower())
    if speaker is None:
        hint = choices_hint(str(role)[:40], _SPEAKERS)
        raise _RecordError(f"{label} has the role {_excerpt(role)}. {hint}")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(_as_text(part["text"], label) for part in content)
    return _Turn(speaker, _as_text(content, label))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and "text" in part


def _history_turns(pairs: Any) -> list[_Turn]:
    is_list = isinstance(pairs, list)
    if not is_list or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _RecordError(
            f'"history" must be a list of [question, answer], not {_excerpt(pairs)}.'
        )
    turns = []
    for question, answer in pairs:
        turns.append(_Turn("User", _as_text(question, '"history"')))
        turns.append(_Turn("Assistant", _as_text(answer, '"history"')))
    return turns


def _dialogue(turns: list[_Turn]) -> Document:
    """Write the turns as one text, in which only the assistant's answers are scored."""
    segments, prompt = [], ""
    for speaker, text in turns:
        if speaker == "Assistant":
            segments.append(Segment(f"{prompt}Assistant:\n", scored=False))
            segments.append(Segment(text, scored=True))
            prompt = "\n"
        else:
            prompt += f"{speaker}:\n{text}\n\n"
    if not segments:
        raise _RecordError("no message is the assistant's, so there is no answer to learn.")
    return tuple(segments)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """A record's fields by lower-case name, without the nulls that exporters write for gaps."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _as_text(value: Any, label: str) -> str:
    """Accept a string, a boolean or a number other than NaN. `label` names it in an error."""
    is_nan = isinstance(value, float) and math.isnan(value)
    if isinstance(value, bool | int | float) and not is_nan:
        return json.dumps(value)
    if not isinstance(value, str):
        raise _RecordError(f"{label} must be text, not {_excerpt(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        surrogate = json.dumps(value[error.start])
        raise _RecordError(
            f"{label} holds {surrogate}, which is half a character. Remove it."
        ) from None
    return value


def _excerpt(value: Any) -> str:
    """The value as JSON, shortened for an error message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."
