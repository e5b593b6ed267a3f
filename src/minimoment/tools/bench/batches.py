"""Turning documents into training batches and a held-out set."""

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
#: Running text is shuffled in pieces of about this many characters.
_PIECE = 2000

#: An array of C ints, which is small and hashable. A token that is not scored is stored as ~token.
_Example = bytes


class Tokenizer(NamedTuple):
    """A tokenizer's `encode`, what it puts before a sequence, and what after an answer."""

    encode: Callable[[str], list[int]]
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()


class Batch(NamedTuple):
    """Tokens, padded on the right, and for each the token that should follow it."""

    inputs: torch.Tensor
    targets: torch.Tensor


@dataclass(frozen=True)
class Batches:
    """A batch for each step, and the held-out batches, which share no example with them."""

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
    """Hold out at most a tenth of the examples, and deal the rest into `steps` batches.

    The seed orders the training examples. The held-out set depends on neither the seed nor the
    steps, so losses compare across both. Only as much text is tokenized as the run can use.
    """
    held_out_batch_size = held_out_batch_size or batch_size
    most = held_out_batches * held_out_batch_size
    found: dict[_Example, None] = {}
    for example in _examples(documents, tokenizer, sequence_length + 1):
        found[array("i", example).tobytes()] = None
        if len(found) >= most + max(steps * batch_size, 9 * most):
            break
    if len(found) < 2:
        raise InputError(
            f"The data gives {len(found)} distinct example(s) of up to {sequence_length} tokens, "
            "and two are needed: one to train on and one to hold out. Add data, or lower "
            "--sequence_length."
        )
    examples = list(found)
    cut = max(1, min(most, len(examples) // 10))
    held_out, training = examples[:cut], examples[cut:]
    order: list[_Example] = []
    shuffler = random.Random(seed)
    while len(order) < steps * batch_size:
        order += shuffler.sample(training, len(training))
    return Batches(
        _deal(order[: steps * batch_size], batch_size), _deal(held_out, held_out_batch_size)
    )


def shuffled_pieces(documents: Sequence[Document]) -> list[tuple[Document, bool]]:
    """Dialogues and pieces of running text in a fixed random order, and whether each is an end."""
    pieces: list[tuple[Document, bool]] = []
    for document in documents:
        if len(document) > 1:
            pieces.append((document, True))
            continue
        text, start = document[0].text, 0
        while start < len(text):
            near, far = start + _PIECE, start + 2 * _PIECE
            end = text.find("\n", near, far) + 1 or text.find(" ", near, far) + 1 or far
            pieces.append(((Segment(text[start:end], True),), end >= len(text)))
            start = end
    random.Random(0).shuffle(pieces)
    return pieces


def _examples(
    documents: Sequence[Document], tokenizer: Tokenizer, size: int
) -> Iterator[list[int]]:
    """Each dialogue is one example. Running text is packed into full ones."""
    start = [~token for token in tokenizer.start]
    room = max(2, size - len(start))
    packed: list[int] = []
    for piece, is_end in shuffled_pieces(documents):
        tokens = []
        for text, scored in piece:
            ending = tokenizer.end if scored and is_end else ()
            tokens += [token if scored else ~token for token in (*tokenizer.encode(text), *ending)]
        if len(piece) == 1:
            packed += tokens
            while len(packed) >= room:
                yield start + packed[:room]
                del packed[:room]
        elif answers := [place for place, token in enumerate(tokens) if token >= 0]:
            # A long prompt loses its beginning, but only to leave half the room to the answer.
            skipped = max(0, min(answers[0] - room // 2, len(tokens) - room))
            yield start + tokens[skipped : skipped + room]


def _deal(examples: list[_Example], batch_size: int) -> list[Batch]:
    batches = []
    for first in range(0, len(examples), batch_size):
        rows = [torch.tensor(array("i", row)) for row in examples[first : first + batch_size]]
        padded = pad_sequence(rows, batch_first=True, padding_value=~0)
        inputs, targets = padded[:, :-1], padded[:, 1:]
        batches.append(Batch(inputs.maximum(~inputs), targets.masked_fill(targets < 0, IGNORED)))
    return batches
