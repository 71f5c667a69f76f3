"""The spec itself."""

from typing import Annotated, Literal

from pydantic import Field

from expspec.spec.base import FreeMapping, LocalPath, MethodSection, Natural, Section, setting
from expspec.spec.data import Data
from expspec.spec.evaluation import Eval
from expspec.spec.expect import Expect
from expspec.spec.grpo import Grpo
from expspec.spec.lineage import Policy, Role
from expspec.spec.pins import Code, ModelSource, TextSource
from expspec.spec.serve import Serve
from expspec.spec.target import Target
from expspec.spec.train import Logging, Lora, Sft, Train
from expspec.spec.vision import Vision

METHOD_SECTIONS: dict[str, type[MethodSection]] = {"sft": Sft, "grpo": Grpo}
"""For each value of `method`, the class of the section that has the same name."""


class Spec(Section):
    """A contract for one fine-tuning experiment."""

    expspec: Literal[1] = setting(doc="The format's version.", kind="label")
    name: Annotated[str, Field(min_length=1, max_length=200)] = setting(doc="Names bundles and runs.", kind="label")
    description: str = setting("", doc="Free text.", kind="label")
    role: Role | None = setting(None, doc="What the model is made for. Later runs inherit it.", kind="label")
    extends: LocalPath | None = setting(None, doc="A spec whose fields this one inherits.", kind="label", pin=True)
    method: Literal["grpo", "sft"] = setting(doc="The training method.")
    seed: Natural = setting(0, doc="Seeds initialisation, data order and sampling.", trl="seed", lt=2**32 - 4096)
    model: ModelSource = setting(doc="The model that training starts from.", trl="model_name_or_path")
    prompt: TextSource | None = setting(
        None, doc="A system prompt, put first in every conversation exactly as the file has it.", trl="system_prompt"
    )
    chat_template: TextSource | None = setting(
        None, doc="A Jinja chat template, in place of the model's own.", trl="chat_template_path"
    )
    data: Data = setting(doc="The data.")
    code: Code | None = setting(None, doc="The commit that holds the experiment's code.")
    train: Train = setting(doc="Optimisation.")
    lora: Lora | None = setting(None, doc="Train an adapter instead of all weights.", trl="use_peft")
    vision: Vision | None = setting(None, doc="Settings for a vision-language model.")
    sft: Sft | None = setting(None, doc="Settings for `method: sft`.")
    grpo: Grpo | None = setting(None, doc="Settings for `method: grpo`.")
    eval: Eval | None = setting(None, doc="Held-out evaluation. `data.eval` alone is scored with the defaults.")
    target: Target = setting(doc="Where and how the job runs.", kind="execution")
    stack: dict[str, str] = setting(
        {}, doc="Package versions that the job must find. Default: the newest supported.", kind="execution"
    )
    expect: Expect = setting(Expect.model_construct(), doc="What the run must show.", kind="execution")
    serve: Serve | None = setting(None, doc="How the model is served, and its serving gates.", kind="execution")
    policy: Policy | None = setting(None, doc="The models and data that the run may descend from.", kind="label")
    logging: Logging = setting(Logging.model_construct(), doc="Experiment trackers.", kind="execution")
    trl: FreeMapping = setting({}, doc="Any other argument of TRL's config class, checked by name and type.")


def with_defaults(spec: Spec) -> Spec:
    """Fill in the defaults that depend on other experiment fields, so that writing one out changes nothing."""
    section = getattr(spec, spec.method) or METHOD_SECTIONS[spec.method]()
    section, batch_size = section.with_defaults(spec.train.batch_size)
    train = spec.train.model_copy(update={"batch_size": batch_size})
    return spec.model_copy(update={"extends": None, spec.method: section, "train": train})
