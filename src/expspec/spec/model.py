"""The top level of a spec."""

from typing import Annotated, Literal

from pydantic import Field

from expspec.spec.base import FreeMapping, LocalPath, Many, MethodSection, Natural, Section, setting
from expspec.spec.data import Data
from expspec.spec.evaluation import Eval
from expspec.spec.expect import Expect
from expspec.spec.grpo import Grpo
from expspec.spec.lineage import Policy, Role
from expspec.spec.pins import Code, Function, ModelSource, TextSource
from expspec.spec.serve import Serve
from expspec.spec.target import Target
from expspec.spec.train import Logging, Lora, Sft, Tokens, Train
from expspec.spec.trainer import OwnTrainer
from expspec.spec.vision import Vision

METHOD_SECTIONS: dict[str, type[MethodSection]] = {"sft": Sft, "grpo": Grpo}
"""For each value of `method`, the class of the section that has the same name."""


class Spec(Section):
    """The definition of one fine-tuning experiment."""

    expspec: Literal[1] = setting(doc="The format's version.", kind="label")
    name: Annotated[str, Field(min_length=1, max_length=200)] = setting(
        doc="The name of the experiment's bundles and runs.", kind="label"
    )
    description: str = setting("", doc="Free text.", kind="label")
    role: Role | None = setting(None, doc="The purpose of the trained model. Later runs inherit it.", kind="label")
    extends: LocalPath | None = setting(None, doc="A spec whose fields this one inherits.", kind="label", pin=True)
    method: Literal["grpo", "sft"] = setting(doc="The training method.")
    seed: Natural = setting(0, doc="The seed for initialization, data order and sampling.", trl="seed", lt=2**32 - 4096)
    model: ModelSource = setting(doc="The model that training starts from.", trl="model_name_or_path")
    prompt: TextSource | None = setting(
        None, doc="A system prompt, prepended verbatim to every conversation.", trl="system_prompt"
    )
    chat_template: TextSource | None = setting(
        None, doc="A Jinja chat template that replaces the model's own.", trl="chat_template_path"
    )
    tokens: Tokens | None = setting(None, doc="Tokens to add to the model's vocabulary.")
    data: Data = setting(doc="The training and evaluation datasets.")
    code: Code | None = setting(None, doc="The git commit of the experiment's code.")
    train: Train = setting(doc="Training hyperparameters.")
    trainer: OwnTrainer | None = setting(None, doc="Your own subclass of TRL's trainer.")
    callbacks: Many[Function] = setting((), doc="Your own `TrainerCallback` classes.")
    lora: Lora | None = setting(None, doc="Train a LoRA adapter instead of all weights.", trl="use_peft")
    vision: Vision | None = setting(None, doc="Settings for a vision-language model.")
    sft: Sft | None = setting(None, doc="Settings for `method: sft`.")
    grpo: Grpo | None = setting(None, doc="Settings for `method: grpo`.")
    eval: Eval | None = setting(
        None, doc="Evaluation settings. Without this section, `data.eval` is scored with the defaults."
    )
    target: Target = setting(doc="Where and how the job runs.", kind="execution")
    stack: dict[str, str] = setting(
        {}, doc="Exact package versions that the job requires. Default: the newest supported.", kind="execution"
    )
    expect: Expect = setting(
        Expect.model_construct(), doc="Conditions for the run to pass, and early stopping.", kind="execution"
    )
    serve: Serve | None = setting(
        None, doc="How to serve the model, and the checks that the server must pass.", kind="execution"
    )
    policy: Policy | None = setting(
        None, doc="Which models and datasets are allowed in the run's lineage.", kind="label"
    )
    logging: Logging = setting(Logging.model_construct(), doc="Experiment trackers.", kind="execution")
    trl: FreeMapping = setting({}, doc="Any other argument of TRL's config class, checked by name and type.")


def with_defaults(spec: Spec) -> Spec:
    """Fill in the defaults that depend on other fields, so that stating one explicitly keeps the digest."""
    section = getattr(spec, spec.method) or METHOD_SECTIONS[spec.method]()
    section, batch_size = section.with_defaults(spec.train.batch_size)
    train = spec.train.model_copy(update={"batch_size": batch_size})
    return spec.model_copy(update={"extends": None, spec.method: section, "train": train})
