"""Links to the public evidence for a rule."""

from functools import partial


def issues(repository: str, *numbers: int) -> tuple[str, ...]:
    """GitHub leads from /issues to a pull request of the same number."""
    return tuple(f"https://github.com/{repository}/issues/{number}" for number in numbers)


def _source(root: str, path: str) -> str:
    return f"https://github.com/{root}/{path}"


deepspeed_issues = partial(issues, "deepspeedai/DeepSpeed")
in_deepspeed = partial(_source, "deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime")
in_transformers = partial(_source, "huggingface/transformers/blob/v5.27.1/src/transformers")
in_accelerate = partial(_source, "huggingface/accelerate/blob/v1.16.0/src/accelerate")
in_llamafactory = partial(_source, "hiyouga/LlamaFactory/blob/v0.9.5/src/llamafactory")
in_paddlenlp = partial(_source, "PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp")
