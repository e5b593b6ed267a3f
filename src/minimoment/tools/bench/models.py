"""Find and build the model that `minimoment compare` trains, and its tokenizer."""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from minimoment.core.errors import InputError
from minimoment.tools.bench.batches import Tokenizer, shuffled_pieces
from minimoment.tools.bench.data import Document
from minimoment.tools.hf.models import build_on_meta, load_config

_SMALL_LLAMA = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
#: A new tokenizer learns from at most this many records or pieces of text.
_TOKENIZER_PIECES = 5000


@dataclass(frozen=True)
class ModelSource:
    """A causal language model that can be built again and again with the same weights.

    Attributes:
        source: A hub name or a folder, or None for the built-in Llama.
        pretrained: Whether the source has weights. If not, they are drawn from the seed.
    """

    config: Any
    source: str | None = None
    pretrained: bool = False

    def build(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        lora_rank: int | None = None,
        seed: int = 0,
    ) -> torch.nn.Module:
        torch.manual_seed(seed)
        auto_class = transformers.AutoModelForCausalLM
        config = copy.deepcopy(self.config)
        if self.pretrained:
            try:
                model = auto_class.from_pretrained(self.source, config=config, dtype=dtype)
            except Exception as error:  # Each file format has its own class of error.
                raise InputError(f"The weights of {self.source} cannot be read: {error}") from error
        else:
            model = auto_class.from_config(config, dtype=dtype)
        if lora_rank:
            model = _with_lora(model, lora_rank)
        return model.to(device)

    def count_parameters(self) -> int:
        model = build_on_meta(copy.deepcopy(self.config))
        return sum(parameter.numel() for parameter in model.parameters())

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model takes, if its config says."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def tokenizer(self, documents: list[Document]) -> Tokenizer:
        """Load the model's tokenizer. If it has neither that nor weights, train a new one."""
        if self.source:
            is_hub_name = not Path(self.source).exists()
            if is_hub_name or _has_file(self.source, _TOKENIZER_FILES):
                return _load_tokenizer(self.source, self.vocab_size)
        if self.pretrained:
            raise InputError(
                f"{self.source} has weights but no tokenizer. Save the one they were trained "
                f"with beside them: tokenizer.save_pretrained({self.source!r})."
            )
        pieces = shuffled_pieces(documents)[:_TOKENIZER_PIECES]
        texts = [segment.text for piece in pieces for segment in piece.segments]
        return _train_tokenizer(texts, self.vocab_size)


def find_model(model: str | None) -> ModelSource:
    """Read `--model`: a hub name, a folder or a config file. None is the built-in Llama."""
    if model is None:
        return ModelSource(transformers.LlamaConfig(**_SMALL_LLAMA))
    config = load_config(model)
    if not _is_causal_lm(config):
        raise InputError(
            f"{model} is a {config.model_type} model, and compare trains only causal language "
            "models. Try one such as HuggingFaceTB/SmolLM2-135M."
        )
    path = Path(model).expanduser()
    if not path.exists():
        return ModelSource(config, model, pretrained=True)
    return ModelSource(config, str(path), pretrained=_has_file(path, _WEIGHT_FILES))


def _is_causal_lm(config: Any) -> bool:
    """transformers also lists models such as BERT and BART as causal, since they can be so used."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    if getattr(config, "is_encoder_decoder", False):
        return False
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not is_masked_lm or getattr(config, "is_decoder", False)


def _has_file(folder: str | Path, patterns: Iterable[str]) -> bool:
    return Path(folder).is_dir() and any(any(Path(folder).glob(pattern)) for pattern in patterns)


def _with_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    return get_peft_model(model, config)


def _load_tokenizer(source: str, vocab_size: int) -> Tokenizer:
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"The tokenizer of {source} cannot be read: {error}") from error

    def encode(text: str) -> list[int]:
        tokens = loaded.encode(text, add_special_tokens=False, verbose=False)
        if max(tokens, default=0) >= vocab_size:
            raise InputError(
                f"The tokenizer of {source} gives token {max(tokens)}, but the model's vocab_size "
                f"is {vocab_size}. Use the tokenizer that belongs to the model."
            )
        return tokens

    adds_bos = loaded.encode("a")[:1] == [loaded.bos_token_id]
    start = (loaded.bos_token_id,) if adds_bos else ()
    end = () if loaded.eos_token_id is None else (loaded.eos_token_id,)
    return Tokenizer(encode, start=start, end=end)


def _train_tokenizer(texts: list[str], vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE. If the vocabulary cannot hold every byte, it keeps the commonest."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = sorted(splitter.alphabet())
    special = ["<end>", "<unknown>"]
    if vocab_size < len(alphabet) + len(special):
        words = (word for text in texts for word, _ in splitter.pre_tokenize_str(text))
        commonest = Counter("".join(words)).most_common(vocab_size - len(special))
        alphabet = [byte for byte, _ in commonest]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unknown>"))
    trained.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=special,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    trained.train_from_iterator(texts, trainer)
    return Tokenizer(lambda text: trained.encode(text).ids, end=(special.index("<end>"),))
