"""Print the table of docs/internals.md, from the code that lays out a real run."""

from transformers import LlamaConfig

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.blocks import blocks_for
from minimoment.core.shards import BoxShard, chunk, overlap
from minimoment.kernels.formats import Format
from minimoment.kernels.table import sum_offsets
from minimoment.tools.hf.models import build_on_meta
from minimoment.torch.roles.preview import named_roles

MODELS = {"Llama 3 8B": (4096, 14336, 32, 32), "Llama 3 70B": (8192, 28672, 80, 64)}
RANKS = (8, 64, 1024)


def held_under_zero_3(role, ranks):
    return overlap(role.numel, 0, 0, -(-role.numel // ranks))[0].numel


def held_under_fsdp2(role, ranks):
    first, *others = ((range(size),) for size in role.shape)
    return BoxShard(role.shape, (chunk(first, ranks, 0), *others)).numel


def mib(size):
    return f"{size / 2**20:,.1f}"


print("| Model | Optimizer | Collective |", " | ".join(f"{n:,} ranks" for n in RANKS), "|")
print("|---|---|" + "--:|" * (1 + len(RANKS)))
for name, (hidden, inner, layers, heads) in MODELS.items():
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )
    roles = list(named_roles(build_on_meta(config)).values())
    rows = [("torch's AdamW", "adamw", Format(moments="fp32"))]
    rows += [(f"`{o.class_name}`", key, Format()) for key, o in OPTIMIZERS.items() if not o.muon]
    for label, algorithm, form in rows:
        pairs = [(role, blocks_for(algorithm, role)) for role in roles]
        collective = 4 * sum_offsets([blocks.shared for _, blocks in pairs])[-1]
        cells = [mib(collective) if label.startswith("`") else "none"]
        for ranks in RANKS:
            sizes = [
                sum(form.state_bytes(blocks, held(role, ranks)) for role, blocks in pairs)
                for held in (held_under_zero_3, held_under_fsdp2)
            ]
            cells.append(mib(max(sizes)))
        print(f"| {name} | {label} |", " | ".join(cells), "|")
