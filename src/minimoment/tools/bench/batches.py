"""Tokenize documents, and divide them into training batches and a held-out set."""

import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from minimoment.core.errors import InputError
from minimoment.tools.bench.data import Document, Segment

#: The target of a position that takes no part in the loss.
IGNORED = -100
#: Running text is cut into pieces of about this many characters, which are then shuffled.
_PIECE_CHARACTERS = 2000

#: One sequence of tokens, as the bytes of an array of C ints, which are compact and hashable.
#: A token that takes no part in the loss is stored as ~token, which is negative.
_Example = bytes


class Tokenizer(NamedTuple):
    """The parts of a tokenizer that batches need.

    Attributes:
        start: The tokens that begin each sequence.
        end: The tokens that follow each answer, and the end of a text.
    """

    encode: Callable[[str], list[int]]
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()


class Piece(NamedTuple):
    """A whole dialogue, or a piece of running text."""

    segments: Document
    ends_document: bool


class Batch(NamedTuple):
    """`inputs` are tokens, padded on the right. `targets` has the token that follows each."""

    inputs: torch.Tensor
    targets: torch.Tensor


@dataclass(frozen=True)
class Batches:
    """A training batch for each step, and the held-out batches. No example is in both."""

    training: list[Batch]
    held_out: list[Batch]


def make_batches(
    documents: Sequence[Document],
    tokenizer: Tokenizer,
    *,
    steps: int,
    batch_size: int,
    sequence_length: int,
    seed: int = 0,
    held_out_batches: int = 8,
    held_out_batch_size: int | None = None,
) -> Batches:
    """Hold out at most a tenth of the examples, and divide the rest into `steps` batches.

    The seed orders the training examples. The held-out set depends on neither the seed nor the
    steps, so runs that differ in those have comparable losses. Only as much text is tokenized as
    the run can use.
    """
    held_out_batch_size = held_out_batch_size or batch_size
    max_held_out = held_out_batches * held_out_batch_size
    training_count = steps * batch_size
    # Even a short run reads ten times the held-out examples, so that the tenth does not cap them.
    enough = max_held_out + max(training_count, 9 * max_held_out)
    distinct: dict[_Example, None] = {}  # A set that keeps its order.
    for tokens in _tokenize(documents, tokenizer, max_length=sequence_length + 1):
        distinct[array("i", tokens).tobytes()] = None
        if len(distinct) >= enough:
            break
    if len(distinct) < 2:
        raise InputError(
            f"The data gives {len(distinct)} distinct example(s) of up to {sequence_length} "
            "tokens, and two are needed: one to train on and one to hold out. Add data, or lower "
            "--sequence_length."
        )

    examples = list(distinct)
    held_out_count = max(1, min(max_held_out, len(examples) // 10))
    held_out, training = examples[:held_out_count], examples[held_out_count:]
    epochs: list[_Example] = []
    shuffler = random.Random(seed)
    while len(epochs) < training_count:
        epochs += shuffler.sample(training, len(training))
    return Batches(
        training=_collate(epochs[:training_count], batch_size),
        held_out=_collate(held_out, held_out_batch_size),
    )


def shuffled_pieces(documents: Sequence[Document]) -> list[Piece]:
    """Cut running text into pieces, and shuffle them with the dialogues, always in the same way."""
    pieces = []
    for document in documents:
        if _is_dialogue(document):
            pieces.append(Piece(document, ends_document=True))
            continue
        text, start = document[0].text, 0
        while start < len(text):
            end = _end_of_piece(text, start)
            segment = Segment(text[start:end], scored=True)
            pieces.append(Piece((segment,), ends_document=end >= len(text)))
            start = end
    random.Random(0).shuffle(pieces)
    return pieces


def _is_dialogue(document: Document) -> bool:
    return len(document) > 1


def _end_of_piece(text: str, start: int) -> int:
    """A piece ends after a line break if there is one in reach, or else after a space."""
    earliest, latest = start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS
    for separator in ("\n", " "):
        position = text.find(separator, earliest, latest)
        if position >= 0:
            return position + 1
    return latest


def _tokenize(
    documents: Sequence[Document], tokenizer: Tokenizer, max_length: int
) -> Iterator[list[int]]:
    """Yield examples: one for each dialogue, and running text packed to the full length."""
    start = [~token for token in tokenizer.start]
    capacity = max(2, max_length - len(start))
    pending_text: list[int] = []
    for piece in shuffled_pieces(documents):
        tokens = _encode_piece(piece, tokenizer)
        if not _is_dialogue(piece.segments):
            pending_text += tokens
            while len(pending_text) >= capacity:
                yield start + pending_text[:capacity]
                del pending_text[:capacity]
            continue
        first_answer = next((index for index, token in enumerate(tokens) if token >= 0), None)
        if first_answer is not None:
            # A dialogue that is too long loses the start of its prompt, until the answer has half
            # of the example. After that, it loses its end.
            skipped = max(0, min(first_answer - capacity // 2, len(tokens) - capacity))
            yield start + tokens[skipped : skipped + capacity]


def _encode_piece(piece: Piece, tokenizer: Tokenizer) -> list[int]:
    tokens: list[int] = []
    for segment in piece.segments:
        encoded = tokenizer.encode(segment.text)
        if segment.scored:
            tokens += encoded
            if piece.ends_document:
                tokens += tokenizer.end
        else:
            tokens += [~token for token in encoded]
    return tokens


def _collate(examples: list[_Example], batch_size: int) -> list[Batch]:
    batches = []
    for first in range(0, len(examples), batch_size):
        rows = [torch.tensor(array("i", row)) for row in examples[first : first + batch_size]]
        padded = pad_sequence(rows, batch_first=True, padding_value=~0)
        inputs, targets = padded[:, :-1], padded[:, 1:]
        # A negative value is ~token. The model reads that token, but the loss leaves it out.
        inputs = torch.where(inputs < 0, ~inputs, inputs)
        batches.append(Batch(inputs, targets.masked_fill(targets < 0, IGNORED)))
    return batches
