"""Turning a row into the text, token ids and loss mask that TRL's trainers make of it."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.plan.rendering.errors import CannotRender, NoAssistantTokens, RenderFailed
from expspec.plan.rendering.template import Span, compiled
from expspec.plan.rendering.tokenizer import load_tokenizer
from expspec.plan.rendering.trl_templates import training_template
from expspec.plan.trl_release import trl_in_use
from expspec.sources.row_formats import Message, is_untrained
from expspec.sources.rows import Row
from expspec.sources.system_prompt import with_system_prompt
from expspec.sources.turn_weights import IGNORED, common_length, without_untrained_turns
from expspec.spec.model import Spec
from expspec.spec.trl_keys import minor_release

_COMMON_PREFIX_SINCE = (1, 14)
"""From this release TRL starts the completion where the prompt's tokens and the row's diverge."""
_CALL_OPTIONS = {"continue_final_message", "chat_template", "tokenizer_kwargs", "sanitize_control_tokens", "truncation"}


@dataclass(frozen=True)
class Rendered:
    """A row's tokens, with the text of each in `pieces`. `splits_prompt`: the prompt alone ends in other tokens."""

    ids: list[int]
    supervised: list[bool]
    pieces: list[str]
    splits_prompt: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Renderer:
    """Renders the rows of one spec. `texts` has its `prompt` and `chat_template`, if it pins them.

    The constructor and every method raise CannotRender where the trainer's result would have to be guessed.
    """

    def __init__(self, spec: Spec, folder: Path, texts: Mapping[str, str], listed: Sequence[str] = ()) -> None:
        if any(getattr(spec, name) and name not in texts for name in ("prompt", "chat_template")):
            raise CannotRender("the spec's prompt or chat template is not available")
        if spec.trl.get("dataset_text_field", "text") != "text":
            raise CannotRender("the spec sets `trl.dataset_text_field`")
        if (spec.trl.get("dataset_kwargs") or {}).get("skip_prepare_dataset"):
            raise CannotRender("the spec sets `skip_prepare_dataset`")
        self.spec, self.prompt = spec, texts["prompt"] if spec.prompt else None
        new_tokens = (tuple(spec.tokens.add), tuple(spec.tokens.add_special)) if spec.tokens else ((), ())
        self.tokenizer = load_tokenizer(folder, new_tokens, listed)
        self.templates = {"default": texts["chat_template"]} if spec.chat_template else self.tokenizer.templates
        self.assistant_only = spec.sft is not None and spec.sft.loss_on == "assistant"
        self.special = dict(self.tokenizer.special)
        self.special |= {name: spec.trl[name] for name in ("eos_token", "pad_token") if spec.trl.get(name)}
        if "eos_token" in self.special:
            self.special.setdefault("pad_token", self.special["eos_token"])

    # Text

    def prepared(self, row: Row) -> Row:
        """The row with the spec's system prompt. The other methods take such rows."""
        if self.prompt is None or (self.spec.sft and row.get("input_ids") is not None):
            return row
        return with_system_prompt(row, self.prompt, self.spec.method)

    def conversation(self, row: Row) -> list[Message] | None:
        """The messages that the template gets. None for a row of text or token ids."""
        if self.spec.sft is None:
            return row["prompt"] if isinstance(row.get("prompt"), list) else None
        if row.get("input_ids") is not None:
            return None
        if not is_pair(row):
            return row.get("messages")
        if isinstance(row["prompt"], list) != isinstance(row["completion"], list):
            message = "One of `prompt` and `completion` is text, and the other a list of messages."
            raise RenderFailed(message, fix="Write both in the same way.")
        return row["prompt"] + row["completion"] if isinstance(row["prompt"], list) else None

    def options(self, row: Row) -> dict[str, Any]:
        """The template's variables for this row, besides the messages and the special tokens."""
        if self.spec.sft is None:
            return {"add_generation_prompt": True, **(self.spec.trl.get("chat_template_kwargs") or {})}
        try:
            tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
            options = {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
            is_valid = all(isinstance(tool, dict) for tool in tools or ())
        except (ValueError, TypeError, RecursionError):
            is_valid = False
        if not is_valid:
            message = "`tools` must be a list of JSON schemas, and `chat_template_kwargs` a mapping."
            raise RenderFailed(message, fix="Correct the row, or rename the column.")
        return options

    def chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """A conversation's text, and where the assistant's turns lie in it. Raises RenderFailed."""
        if unsupported := sorted(_CALL_OPTIONS & {name for name, value in options.items() if value}):
            raise CannotRender(f"`chat_template_kwargs` sets `{unsupported[0]}`")
        name = "tool_use" if options.get("tools") is not None and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise CannotRender("the model has no chat template")
        source = self._training_template if self.assistant_only else self.templates[name]
        return compiled(source).render(messages, {**self.special, **options})

    @cached_property
    def _training_template(self) -> str:
        if len(self.templates) > 1:
            raise CannotRender("with `loss_on: assistant` TRL may swap the model's several chat templates")
        compiled(self.templates["default"])
        return training_template(self.templates["default"], self.spec)

    # Tokens

    def tokens(self, row: Row) -> Rendered:
        """The row before truncation. In GRPO it is the prompt, of which no token is supervised."""
        sft, messages = self.spec.sft, self.conversation(row)
        if sft and row.get("input_ids") is not None:
            return self._pretokenized(row)
        options = self.options(row) if messages else {}
        text, spans = self.chat(messages, options) if messages else (self._plain_text(row), [])
        encoding = self._encoded(text, is_plain=not messages)
        ids, offsets = encoding.ids, encoding.offsets
        mask, splits_prompt = [sft is not None] * len(ids), False
        if messages and self.assistant_only:
            mask = _within(offsets, spans)
            if not any(mask):
                message = "This row has no token inside a `{% generation %}` block, on which TRL raises an error."
                raise NoAssistantTokens(message, fix="Give every row an `assistant` message.", is_about_row=True)
        if sft and is_pair(row):
            prompt = self.chat(row["prompt"], options | {"add_generation_prompt": True})[0] if messages else None
            prompt_ids = self._encoded(row["prompt"] if prompt is None else prompt, is_plain=not messages).ids
            start = common_length(prompt_ids, ids)
            splits_prompt = start < len(prompt_ids)
            if sft.loss_on in ("auto", "completion"):
                start = start if self._starts_where_diverging else len(prompt_ids)
                mask = [position >= start for position in range(len(ids))]
        if sft and messages and any(map(is_untrained, messages)):
            mask = self._without_untrained_turns(row, messages, ids, mask)
        return Rendered(ids, mask, _pieces(text, encoding), splits_prompt)

    def truncated(self, rendered: Rendered) -> Rendered:
        """What is left of a row at `sft.max_tokens`. Some packing strategies continue it in the next sequence."""
        limit, options = self.spec.sft and self.spec.sft.max_tokens, self.spec.trl
        is_packed = bool(self.spec.sft and self.spec.sft.packing)
        if not limit or (is_packed and options.get("packing_strategy", "bfd") != "bfd"):
            return rendered
        kept = slice(-limit, None) if options.get("truncation_mode") == "keep_end" and not is_packed else slice(limit)
        ids, supervised, pieces = rendered.ids[kept], rendered.supervised[kept], rendered.pieces[kept]
        return replace(rendered, ids=ids, supervised=supervised, pieces=pieces)

    def apply_chat_template(self, messages: list[Message], **options: Any) -> dict[str, list[int]]:
        """The method of transformers' tokenizers, as far as `without_untrained_turns` uses it."""
        return {"input_ids": self._encoded(self.chat(messages, options)[0], is_plain=False).ids}

    @cached_property
    def _starts_where_diverging(self) -> bool:
        return minor_release(trl_in_use(self.spec)) >= _COMMON_PREFIX_SINCE

    @cached_property
    def _end_tokens(self) -> list[int]:
        """The EOS token, and the added token that closes an answer under the model's own template."""
        backend, answer = self.tokenizer.backend, "the answer"
        chat = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": answer}]
        closing = compiled(self.templates["default"]).render(chat, self.special)[0].rpartition(answer)[2]
        visible = [token for token in self._encoded(closing, is_plain=False).ids if _is_visible(backend, token)]
        ends = [backend.token_to_id(self.special.get("eos_token", "")), *(self.tokenizer.added.keys() & visible[-1:])]
        return [token for token in ends if token is not None]

    def _without_untrained_turns(
        self, row: Row, messages: list[Message], ids: list[int], mask: list[bool]
    ) -> list[bool]:
        labels = [token if wanted else IGNORED for token, wanted in zip(ids, mask, strict=True)]
        options = {name: row.get(name) for name in ("tools", "chat_template_kwargs")}
        tokenized = options | {"messages": messages, "input_ids": ids, "labels": labels}
        labels = without_untrained_turns(tokenized, self, None, self._end_tokens, self.assistant_only)["labels"]
        return [label != IGNORED for label in labels]

    def _plain_text(self, row: Row) -> str:
        """In SFT, TRL adds the EOS token to `text` if the row has that column, and otherwise to the completion."""
        if self.spec.sft is None:
            return str(row["prompt"])
        if "eos_token" not in self.special:
            raise CannotRender("the tokenizer has no EOS token")
        eos, last = self.special["eos_token"], row["completion"] if is_pair(row) else row.get("text")
        if not isinstance(last, str):
            raise RenderFailed(f"`text` is a {type(last).__name__}, and must be a string.", fix="Correct the row.")
        if not is_pair(row):
            return last.removesuffix(eos) + eos
        goes_elsewhere = isinstance(row.get("text"), str) and not row["text"].endswith(eos)
        return str(row["prompt"] + (last if goes_elsewhere else last.removesuffix(eos) + eos))

    def _pretokenized(self, row: Row) -> Rendered:
        ids, labels = row["input_ids"], row.get("labels")
        if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**32 for token in ids):
            raise RenderFailed("`input_ids` must be a list of token ids.", fix="Correct the row.")
        loss_on = self.spec.sft and self.spec.sft.loss_on
        names = ["assistant_masks"]
        if loss_on == "completion" or (loss_on == "auto" and is_pair(row)):
            names.append("completion_mask")
        masks = [row[name] for name in names if isinstance(row.get(name), list)]
        if isinstance(labels, list):
            masks = [[label != IGNORED for label in labels]]
        if any(len(mask) != len(ids) for mask in masks):
            raise RenderFailed("The labels or masks are not as long as `input_ids`.", fix="Correct the row.")
        mask = [all(bits) for bits in zip([True] * len(ids), *masks, strict=True)]
        return Rendered(ids, mask, _decoded(self.tokenizer.backend, ids))

    def _encoded(self, text: str, *, is_plain: bool) -> Any:
        """A template writes its own special tokens, and plain text gets the tokenizer's."""
        backend = self.tokenizer.backend
        try:
            return backend.encode(text, add_special_tokens=is_plain)
        except Exception as error:  # the library raises no narrower class
            cause = "it is not valid Unicode" if isinstance(error, TypeError | UnicodeError) else str(error)
            raise RenderFailed(f"The tokenizer rejects the text: {cause}.", fix="Correct the row.") from None


def is_pair(row: Row) -> bool:
    return row.get("prompt") is not None and row.get("completion") is not None


def _is_visible(backend: Any, token: int) -> bool:
    return bool(backend.decode([token], skip_special_tokens=False).strip())


def _within(offsets: Sequence[Span], spans: Sequence[Span]) -> list[bool]:
    """Whether each token overlaps one of the spans."""
    mask, remaining = [], iter(spans)
    span = next(remaining, None)
    for start, end in offsets:
        while span and start >= span[1]:
            span = next(remaining, None)
        mask.append(span is not None and end > span[0])
    return mask


def _pieces(text: str, encoding: Any) -> list[str]:
    """Divide the text among its tokens. A token that the tokenizer added, such as BOS, is given its own name."""
    is_added = [sequence is None for sequence in encoding.sequence_ids]
    ends = list(itertools.accumulate((end for _, end in encoding.offsets), max))
    if own := [position for position, added in enumerate(is_added) if not added]:
        ends[own[-1] :] = [len(text)] * (len(ends) - own[-1])
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *ends])]
    if not any(is_added):
        return pieces
    return [token if added else piece for piece, token, added in zip(pieces, encoding.tokens, is_added, strict=True)]


def _decoded(backend: Any, ids: list[int]) -> list[str]:
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    try:
        return [stream.step(backend, token) or "" for token in ids]
    except Exception:  # some decoders rewrite what they have already returned
        return [backend.decode([token], skip_special_tokens=False) for token in ids]
