"""The `train`, `lora`, `tokens`, `sft` and `logging` sections."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from expspec.spec.base import Count, Interval, Many, MethodSection, Natural, NonNegative, Section, Share, setting
from expspec.spec.pins import AdapterSource

Precision = Literal["fp32", "bf16-mixed", "fp16-mixed", "bf16"]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Optimizer = Literal[
    "adamw_torch_fused",
    "adamw_torch",
    "adafactor",
    "sgd",
    "adagrad",
    "rmsprop",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "lion_8bit",
    "lion_32bit",
]
Names = Annotated[Many[str], AfterValidator(lambda names: tuple(sorted(set(names))))]


class Train(Section):
    """Training length, batch size, precision, optimizer and checkpoints."""

    learning_rate: NonNegative = setting(doc="The peak learning rate.", trl="learning_rate")
    steps: Natural | None = setting(None, doc="The number of optimizer steps. Give this or `epochs`.", trl="max_steps")
    epochs: NonNegative | None = setting(
        None, doc="The number of epochs, which may be fractional. Give this or `steps`.", trl="num_train_epochs"
    )
    batch_size: Count | None = setting(
        None,
        doc="Global batch size: micro-batch × gradient accumulation × data-parallel ranks. Default: 8 for SFT, one "
        "rollout for GRPO.",
        trl="gradient_accumulation_steps",
    )
    precision: Precision = setting(
        "bf16-mixed",
        doc="`-mixed` computes in 16 bits and keeps the trainable weights in fp32; `bf16` keeps them in bf16.",
        trl=("bf16", "fp16", "dtype", "torch_dtype"),
    )
    schedule: Schedule = setting("linear", doc="The learning rate schedule after the warm-up.", trl="lr_scheduler_type")
    warmup_steps: Natural = setting(0, doc="Steps over which the learning rate rises from 0.", trl="warmup_steps")
    warmup_ratio: Share = setting(0.0, doc="The warm-up as a fraction of all steps.", trl="warmup_ratio", lt=1)
    optimizer: Optimizer = setting("adamw_torch_fused", doc="The optimizer, by its name in transformers.", trl="optim")
    weight_decay: NonNegative = setting(0.0, doc="Weight decay. Biases and norms are exempt.", trl="weight_decay")
    max_grad_norm: NonNegative = setting(
        1.0, doc="The gradient clipping norm; 0 disables clipping.", trl="max_grad_norm"
    )
    save_every: Interval | None = setting(
        None,
        doc="Save a checkpoint every this many steps, or each `epoch`. Default: only the final model.",
        kind="execution",
        trl=("save_steps", "save_strategy"),
    )
    keep_checkpoints: Count | None = setting(
        None,
        doc="Keep only this many of the newest checkpoints, and the best one under `eval.export: best`.",
        kind="execution",
        trl="save_total_limit",
    )
    activation_checkpointing: bool = setting(
        True,
        doc="Gradient checkpointing: recompute activations in the backward pass, to save memory.",
        kind="execution",
        trl=("gradient_checkpointing", "activation_checkpointing"),
    )


class Lora(Section):
    """Train a low-rank adapter and leave the base frozen."""

    rank: Count = setting(8, doc="The adapter's rank.", trl=("lora_r", "r"))
    alpha: NonNegative = setting(16.0, doc="The update is scaled by alpha / rank.", trl="lora_alpha")
    dropout: Share = setting(0.0, doc="Dropout on the adapter's input.", trl="lora_dropout")
    targets: Names = setting(
        ("all-linear",),
        doc="The modules to adapt: `all-linear`, module name suffixes (`[q_proj, v_proj]`), or one regular expression.",
        trl=("lora_target_modules", "target_modules"),
        min_length=1,
    )
    train_fully: Names = setting(
        (),
        doc="Modules that are trained in full and saved with the adapter: PEFT's `modules_to_save`.",
        trl=("lora_modules_to_save", "modules_to_save"),
    )
    rslora: bool = setting(False, doc="Rank-stabilized LoRA: scale by alpha / √rank.", trl="use_rslora")
    dora: bool = setting(False, doc="DoRA: also train the magnitude of each adapted weight's rows.", trl="use_dora")
    start_from: AdapterSource | None = setting(
        None,
        doc="An adapter to continue training. The other `lora` fields must describe it. It is the KL reference, and "
        "the run's changes are measured against it.",
    )
    quantize: Literal["nf4"] | None = setting(
        None, doc="Load the frozen base model in 4 bits (QLoRA).", trl="load_in_4bit"
    )
    double_quantize: bool = setting(
        False,
        doc="With `quantize`, also quantize the quantization constants.",
        trl=("use_bnb_nested_quant", "bnb_4bit_use_double_quant"),
    )


class Tokens(Section):
    """New tokens, which get their ids in the order written. The embeddings and the output head grow to hold them."""

    add: Many[Annotated[str, Field(min_length=1)]] = setting((), doc="Ordinary tokens, as in `tokenizer.add_tokens`.")
    add_special: Many[Annotated[str, Field(min_length=1)]] = setting(
        (), doc="Special tokens, added after those. Decoding leaves them out, so rewards do not see them in the text."
    )


class Sft(MethodSection):
    """Supervised fine-tuning."""

    max_tokens: Count | None = setting(
        1024,
        doc="Longer rows are truncated to this many tokens; `null` disables truncation.",
        trl=("max_length", "max_seq_length"),
    )
    loss_on: Literal["auto", "all", "completion", "assistant"] = setting(
        "auto",
        doc="Which tokens the loss is computed on. `auto` is `completion` for prompt-completion rows and `all` for "
        "the rest.",
        trl=("completion_only_loss", "assistant_only_loss"),
    )
    loss_type: Literal["nll", "dft"] = setting("nll", doc="Cross-entropy, or dynamic fine-tuning.", trl="loss_type")
    packing: bool = setting(False, doc="Pack rows into sequences of `max_tokens`.", trl="packing")


class Logging(Section):
    """Experiment trackers for the trainer's metrics. The run record is always written."""

    report_to: Many[Literal["wandb", "tensorboard", "mlflow", "trackio"]] = setting(
        (), doc="Trackers to log to.", trl="report_to"
    )
    project: str | None = setting(
        None,
        doc="The W&B or trackio project, or the MLflow experiment.",
        kind="label",
        trl=("project", "wandb_project"),
    )
    entity: str | None = setting(None, doc="The W&B team or user.", kind="label", trl="wandb_entity")
    run_name: str | None = setting(
        None, doc="The run's name in the tracker. Default: `name`.", kind="label", trl="run_name"
    )
    keep_rollouts: Natural = setting(
        32,
        doc="GRPO: keep the best and worst completions of at most this many rollouts, spread over the run, in "
        "`rollouts.jsonl`. 0 keeps none.",
    )
