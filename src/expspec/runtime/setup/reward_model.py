"""A reward model as a reward function. Each rank holds a whole, frozen copy."""

from typing import Any

import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from expspec.core.errors import RuleViolation
from expspec.core.text import join_words
from expspec.plan.rules.rewards import NO_TEMPLATE, REWARD_MODEL_SCORES
from expspec.runtime.job import Job
from expspec.runtime.setup.model import attention_for

TOKENS_PER_PASS = 16_384
_DTYPES = {"fp32": torch.float32, "fp16-mixed": torch.float16}


class RewardModel:
    """Scores each prompt with its completion, rendered and tokenized as GRPOTrainer does for a reward model.

    TRL would score all of a rank's completions in one forward pass, and only while it trains. This bounds the pass,
    and also serves held-out scoring.
    """

    def __init__(self, job: Job, field: str) -> None:
        spec, folder = job.spec, job.path(field)
        trusted = bool(spec.trl.get("trust_remote_code"))
        self.field, self.template_options = field, spec.trl.get("chat_template_kwargs") or {}
        self.model, loaded = AutoModelForSequenceClassification.from_pretrained(
            folder,
            num_labels=1,
            dtype=_DTYPES.get(spec.train.precision, torch.bfloat16),
            attn_implementation=attention_for(spec, folder),
            trust_remote_code=trusted,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if untrained := sorted({*loaded["missing_keys"], *(name for name, *_ in loaded["mismatched_keys"])}):
            message = f"The reward model has no weights for {join_words(untrained, 'and', 3)}, so it scores at random."
            raise RuleViolation(REWARD_MODEL_SCORES.fail(message, field=field))
        self.model.eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, padding_side="right")
        if self.tokenizer.pad_token_id is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        config = self.model.config.get_text_config()
        # The score is read at the last token that is not padding.
        config.pad_token_id, config.use_cache = self.tokenizer.pad_token_id, False

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [self._text(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        inputs = self.tokenizer(text=texts, return_tensors="pt", padding=True, add_special_tokens=False)
        size, scores = max(1, TOKENS_PER_PASS // inputs["input_ids"].size(1)), []
        with torch.inference_mode():
            for start in range(0, len(texts), size):
                batch = {name: rows[start : start + size].to(self.model.device) for name, rows in inputs.items()}
                scores += self.model(**batch).logits[:, 0].float().tolist()
        return scores

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return str(prompt + completion)
        if self.tokenizer.chat_template is None:
            raise RuleViolation(REWARD_MODEL_SCORES.fail(NO_TEMPLATE, fix="Use one that has.", field=self.field))
        conversation = {"messages": prompt + completion}
        return str(trl.apply_chat_template(conversation, self.tokenizer, **self.template_options)["text"])
