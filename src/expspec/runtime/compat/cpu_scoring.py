"""Making TRL's fused output head cheap on a CPU, for a smoke test, whose small model has a full-size vocabulary."""

import sys

_TOKENS_PER_TILE = 16


def score_only_labelled_tokens() -> None:
    """Without Triton, TRL 1.20 scores prompts and padding too, in tiles of gigabytes. Other releases are left alone."""
    from trl.trainer import utils

    kernel = sys.modules.get("trl.kernels.chunked_logprob")
    if kernel and hasattr(kernel, "TOKEN_CHUNK_SIZE") and hasattr(utils, "_use_triton"):
        vars(kernel)["TOKEN_CHUNK_SIZE"] = _TOKENS_PER_TILE
        vars(utils)["_use_triton"] = lambda device: True  # there it only selects the tokens; the kernel asks again
