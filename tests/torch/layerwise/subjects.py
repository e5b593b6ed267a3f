"""Tiny models of real classes, and a loop that trains them with and without `layerwise`."""

import contextlib

import torch
import transformers as T
from torch import nn
from torch.nn import functional as F

import minimoment as mm

VOCABULARY = 61
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
}
#: Tokens in each micro-batch of a window.
LENGTHS = (7, 13, 9)


def llama(**options):
    return T.LlamaForCausalLM(T.LlamaConfig(**{**SIZES, **options}))


def lora(model=None):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    return peft.get_peft_model(model or llama(), config).train()


def qlora():
    import bitsandbytes as bnb

    model = llama(hidden_size=64, intermediate_size=64)
    for layer in list(model.model.layers.modules()):
        for name, old in layer.named_children():
            if isinstance(old, nn.Linear):
                new = bnb.nn.Linear4bit(*old.weight.shape[::-1], bias=False, quant_type="nf4")
                new.load_state_dict(old.state_dict())
                setattr(layer, name, new.to("cpu"))
    model.is_loaded_in_4bit = True
    return lora(model)


def llava():
    vision = T.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = T.LlavaConfig(
        vision_config=vision, text_config=T.LlamaConfig(**SIZES), image_token_id=1
    )
    return T.LlavaForConditionalGeneration(config)


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 32}
    config = T.WhisperConfig(**SEQ2SEQ, **sizes, encoder_layerdrop=0.3, dropout=0.1)
    return T.WhisperForConditionalGeneration(config)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Plain(nn.Module):
    """A model as people write it from scratch. `run` says how it calls its blocks."""

    def __init__(self, run=None, block=Block, depth=3, width=32):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)
        self.run = run or in_turn

    def forward(self, input_ids, labels):
        hidden, extra = self.run(self.blocks, self.embed(input_ids))
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())
        return {"loss": loss + extra}


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x, 0


def twice(blocks, x):
    return in_turn([*blocks, *blocks], x)


def with_skip(blocks, x):
    """The embeddings also go round the blocks, as a diffusion model's time does."""
    return in_turn(blocks, x)[0] * x, 0


def own_checkpoints(blocks, x, reentrant=False):
    for block in blocks:
        x = torch.utils.checkpoint.checkpoint(
            lambda x, b=block: b(x).tanh(), x, use_reentrant=reentrant
        )
    return x, 0


class Routed(Block):
    """It leaves a loss on an attribute."""

    def forward(self, x):
        hidden = self.norm(x)
        self.penalty = self.mlp[0](hidden).square().mean()
        return x + self.mlp(hidden)


def with_penalties(blocks, x):
    return in_turn(blocks, x)[0], sum(block.penalty for block in blocks)


class Normalised(Block):
    def __init__(self, width):
        super().__init__(width)
        self.statistics = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.statistics(super().forward(x).transpose(1, 2)).transpose(1, 2)


MODELS = {
    "llama": llama,
    "llama-tied": lambda: llama(tie_word_embeddings=True),
    "llama-in-eval-mode": lambda: llama().eval(),
    "gpt2-dropout": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=3, n_head=4)
    ),
    "gemma2-capped": lambda: T.Gemma2ForCausalLM(
        T.Gemma2Config(**SIZES, head_dim=8, final_logit_softcapping=0.3)
    ),
    "mixtral-router-loss": lambda: T.MixtralForCausalLM(
        T.MixtralConfig(
            **SIZES, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5
        )
    ),
    "bart": lambda: T.BartForConditionalGeneration(T.BartConfig(**SEQ2SEQ)),
    "t5": lambda: T.T5ForConditionalGeneration(
        T.T5Config(
            vocab_size=VOCABULARY,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            decoder_start_token_id=0,
        )
    ),
    "llava": llava,
    "whisper": whisper,
    "lora": lora,
    "qlora": qlora,
    "plain": Plain,
    "plain-shared-blocks": lambda: Plain(twice),
    "plain-skip": lambda: Plain(with_skip),
    "plain-own-checkpoints": lambda: Plain(own_checkpoints),
    "plain-loss-on-attribute": lambda: Plain(with_penalties, Routed),
    "plain-batch-norm": lambda: Plain(block=Normalised),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def window(name, step, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(step)
    for index, length in enumerate(lengths):
        tokens = torch.randint(2, VOCABULARY, (2, length), generator=generator)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if name == "whisper":
            del batch["input_ids"]
            batch["input_features"] = torch.randn(2, 8, 12, generator=generator)
        elif name == "llava" and index != 1:  # One micro-batch has text alone.
            tokens[:, :4] = 1
            batch["pixel_values"] = torch.randn(2, 3, 8, 8, generator=generator)
        yield batch


def optimizer_for(model, cls=mm.AdamFactored, **options):
    # With a large eps, the update follows the gradient's size, and so shows a wrong clip.
    defaults = {"lr": 1e-2, "eps": 1e-3, "moments": "fp32", "max_grad_norm": 0.05}
    return cls(model, **{**defaults, **options})


def train(
    model, optimizer, name="llama", steps=range(3), *, scaler=None, around=contextlib.nullcontext
):
    """An ordinary loop with accumulation. Returns each step's gradient norm."""
    norms, device = [], next(model.parameters()).device
    for step in steps:
        torch.manual_seed(step)
        for batch in window(name, step):
            with around():
                loss = model(**{key: value.to(device) for key, value in batch.items()})["loss"]
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        norms.append(None if optimizer.grad_norm is None else float(optimizer.grad_norm))
    return norms


def trained(name, layerwise=None, **options):
    """The model's state and the norms after three steps. `layerwise` has that call's options."""
    model = build(name)
    optimizer = optimizer_for(model, **options)
    if layerwise is not None:
        mm.layerwise(model, optimizer, **layerwise)
    norms = train(model, optimizer, name)
    return model.state_dict(), norms
