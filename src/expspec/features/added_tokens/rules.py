"""Validation of `tokens`: new tokens must be trained, and every model that reads them must have them."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.models.adapters import adapter_of
from expspec.plan.context import ValidationContext, check
from expspec.plan.rules.settings import SETTINGS_AGREE

TOKENS_TRAINED = Rule(
    "added-tokens-trained",
    reason="A new token's rows in the embeddings and the output head start untrained. If they stay frozen, the model "
    "can neither read nor write the token.",
    fix="List the embeddings and the output head in `lora.train_fully`.",
)


@check
def added_tokens_trained(context: ValidationContext) -> Iterator[Finding]:
    lora, model = context.spec.lora, context.inputs.models.get("model")
    if lora is None:
        return
    if (architecture := model.exact_architecture if model else None) is None:
        yield TOKENS_TRAINED.deferred("The job checks that the embeddings and the head are trained.", field="tokens")
        return
    trained = {module.name for module in adapter_of(architecture, lora).whole}
    if frozen := [module.name for module in architecture.token_modules if module.name not in trained]:
        yield frozen_rows(frozen, lora.train_fully)
    else:
        yield TOKENS_TRAINED.ok("The embeddings and the head are trained in full.", field="tokens")


def frozen_rows(modules: list[str], train_fully: tuple[str, ...]) -> Finding:
    names = [module.rpartition(".")[2] for module in modules]
    message = f"LoRA leaves `{'` and `'.join(names)}` frozen, so the new tokens would never be trained."
    fix = f"Set `lora.train_fully: [{', '.join((*train_fully, *names))}]`."
    return TOKENS_TRAINED.fail(message, fix=fix, field="tokens")


@check
def added_tokens_agree(context: ValidationContext) -> Iterator[Finding]:
    spec = context.spec
    assert spec.tokens is not None
    tokens = [*spec.tokens.add, *spec.tokens.add_special]
    if not tokens:
        yield SETTINGS_AGREE.fail("`tokens` lists no token.", fix="Give `add` or `add_special`.", field="tokens")
    if len(set(tokens)) < len(tokens):
        twice = next(token for index, token in enumerate(tokens) if token in tokens[:index])
        yield SETTINGS_AGREE.fail(f"`{twice}` is listed twice.", fix="Remove one.", field="tokens")
    fix = "Add the tokens in an SFT run, and start this run from its model."
    if spec.target.vllm:
        message = "vLLM loads the pinned model, which lacks the new tokens."
        yield SETTINGS_AGREE.fail(message, fix=fix, field="tokens")
    if spec.grpo and spec.grpo.teachers:
        message = "A teacher must share the student's vocabulary, and does not get the new tokens."
        yield SETTINGS_AGREE.fail(message, fix=fix, field="tokens")
