"""Builds the links to the issues and source files that each rule cites as its evidence."""

_SOURCES = {
    "deepspeed": "deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime",
    "transformers": "huggingface/transformers/blob/v5.27.1/src/transformers",
    "accelerate": "huggingface/accelerate/blob/v1.16.0/src/accelerate",
    "llamafactory": "hiyouga/LlamaFactory/blob/v0.9.5/src/llamafactory",
    "axolotl": "axolotl-ai-cloud/axolotl/blob/067b021c8b87/src/axolotl",
    "swift": "modelscope/ms-swift/blob/3602360a5623/swift",
    "torch": "pytorch/pytorch/blob/v2.13.0/torch",
    "paddlenlp": "PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp",
}
DEEPSPEED = "deepspeedai/DeepSpeed"


def issues(repository: str, *numbers: int) -> list[str]:
    """Links to issues or pull requests. GitHub redirects /issues/N to a pull request N."""
    return [f"https://github.com/{repository}/issues/{number}" for number in numbers]


def source(library: str, path: str) -> str:
    """A link to a file of a library, at the release that the rule was checked against."""
    return f"https://github.com/{_SOURCES[library]}/{path}"
