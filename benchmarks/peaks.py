"""The memory estimate beside the real peak, for SFT and GRPO on one GPU of this machine.

    python benchmarks/peaks.py [--width 1024] [--tokens 1024]

Each case trains a random Llama of eight layers for two steps, and needs no download. The peak is
`torch.cuda.max_memory_allocated()`, as the run records it. With FAKE_CUDA=1 it runs on the stand-in for CUDA, which
counts the tensors of the CPU's kernels; use a small width there.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.gpu import Machine
from support.models import build
from support.project import WORDS, Project, make_model

MIB = 2**20
NO_CHECKPOINTING = {"train.activation_checkpointing": False}
LORA = {"lora": {"rank": 16}}
CASES = {
    "SFT, full": ("sft", {}),
    "SFT, full, no checkpointing": ("sft", NO_CHECKPOINTING),
    "SFT, LoRA": ("sft", LORA),
    "GRPO, full": ("grpo", {}),
    "GRPO, full, with a reference": ("grpo", {"grpo.kl_beta": 0.05}),
    "GRPO, LoRA": ("grpo", LORA),
    "GRPO, LoRA, no checkpointing": ("grpo", LORA | NO_CHECKPOINTING),
}


def text(row: int, words: int) -> str:
    return " ".join(WORDS[(row + row * n + n) % len(WORDS)] for n in range(words))


def make_project(folder: Path, width: int, tokens: int) -> Project:
    """SFT's rows fill `tokens`. GRPO's prompts fill seven eighths, and its completions the rest."""
    import transformers

    transformers.logging.disable_progress_bar()
    make_model(folder / "tiny")
    project = Project.create(folder / "project", folder / "tiny")
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(2, width // 128)}
    ids = {"vocab_size": 32 * width, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 7}
    config = {"model_type": "llama", "num_hidden_layers": 8, "max_position_embeddings": 2 * tokens, **sizes, **ids}
    build(config, "cpu").save_pretrained(project / "base")
    project.rows("pairs.jsonl", [{"text": text(row, tokens - 1)} for row in range(32)])
    prompts = [[{"role": "user", "content": text(row, tokens * 7 // 8 - 3)}] for row in range(16)]
    project.rows("prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    return project


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=1024, help="the hidden size; the vocabulary is 32 times this")
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    options = parser.parse_args()
    if (machine := Machine.here()) is None:
        sys.exit("torch sees no GPU. Set FAKE_CUDA=1 to use the stand-in.")
    usual = {"target.devices_per_node": 1, "target.micro_batch_size": 4, "train.steps": 2, "train.learning_rate": 1e-4}
    methods = {
        "sft": {"sft.max_tokens": options.tokens},
        "grpo": {"grpo.max_completion_tokens": options.tokens // 8, "grpo.group_size": 4},
    }
    errors = []
    print(f"{'':<30}{'estimated':>14}{'measured':>14}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        project = make_project(Path(scratch), options.width, options.tokens)
        for name, (method, changes) in CASES.items():
            run = machine.train(machine.spec(project, method, machine.target | usual | methods[method] | changes))
            if not (peak := run.verify().json.get("memory", {}).get("allocated")):
                sys.exit(f"{name} recorded no peak:\n{run.log}")
            estimated, measured = peak["estimated"] / MIB, peak["measured"] / MIB
            errors.append(abs(estimated / measured - 1))
            print(f"{name:<30}{estimated:>10,.0f} MiB{measured:>10,.0f} MiB{estimated / measured:>8.2f}", flush=True)
            shutil.rmtree(run.folder)
    print(f"median error {statistics.median(errors):.0%}, worst {max(errors):.0%}")


if __name__ == "__main__":
    main()
