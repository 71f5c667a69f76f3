"""Sampling from an OpenAI-compatible server, in place of the trainer's own model.

Prompts go to `/completions` as the spec's template renders them. Only those with images, and all of them if the server
has no such endpoint, go to `/chat/completions`. Each completion is a request with a seed of its own, since many servers
ignore `n`.
"""

import base64
import io
import json
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from expspec.core.errors import ExpspecError
from expspec.core.text import join_words
from expspec.plan.served import SERVER_MATCHES
from expspec.runtime.compat.probe import replace_sampler
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.job import Job
from expspec.runtime.wrapping import listen
from expspec.sources.server import Rejected, Server

CONCURRENT_REQUESTS = 16
TEXT, CHAT = "completions", "chat/completions"
_INVALID, _NO_ENDPOINT = (400, 422), (404, 405, 501)
# The settings that the OpenAI API lacks, each with the value at which it has no effect.
_EXTRA_SETTINGS = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}


class _Prompt(NamedTuple):
    ids: list[int]
    images: list[Any]
    seed: int


class _Dialect(NamedTuple):
    """One way to ask: the endpoint, whether the prompt is token ids, and the fields beyond the OpenAI API's."""

    path: str
    as_ids: bool
    extra: dict[str, Any]


class ServerSampler:
    def __init__(self, job: Job, trainer: GrpoTrainer) -> None:
        self.job, self.trainer, self.tokenizer = job, trainer, tokenizer_of(trainer)
        self.options, self.config = job.plan.options["server"], trainer.generation_config
        self.server = Server(self.options["url"], self.options["key_env"])
        stops = self.config.eos_token_id
        self._stops = [stops] if isinstance(stops, int) else list(stops)
        self._seeds = random.Random(job.spec.seed)
        self._dialects: dict[bool, _Dialect] = {}
        """By whether a prompt has images."""
        self._conversations: dict[tuple[int, ...], list[Any]] = {}
        listen(trainer.processing_class, "apply_chat_template", self._on_rendered, with_keywords=True)
        replace_sampler(trainer, self.sample)

    def sample(self, ids: list[list[int]], images: list[Any] | None) -> list[list[int]]:
        pairs = zip(ids, images or [None] * len(ids), strict=True)
        prompts = [_Prompt(list(map(int, own)), seen or [], self._seeds.getrandbits(31)) for own, seen in pairs]
        answers = {}
        for index, prompt in enumerate(prompts):
            if bool(prompt.images) not in self._dialects:
                answers[index] = self._negotiate(prompt)
        # A tokenizer is not thread-safe, so the threads only send.
        requests = {
            index: self._request(self._dialects[bool(prompt.images)], prompt)
            for index, prompt in enumerate(prompts)
            if index not in answers
        }
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            answers |= zip(requests, pool.map(lambda request: self._send(*request), requests.values()), strict=True)
        self._conversations.clear()
        return [self._completion_ids(answers[index]) for index in range(len(prompts))]

    def _negotiate(self, prompt: _Prompt) -> dict[str, Any]:
        """Find the most exact request that the server accepts, and return its answer."""
        errors: list[Rejected] = []
        for path in (CHAT,) if prompt.images else (TEXT, CHAT):
            for dialect in self._candidates(path):
                try:
                    choice = self._send(*self._request(dialect, prompt))
                except Rejected as error:
                    errors.append(error)
                    if error.status in _NO_ENDPOINT:
                        break
                    if error.status not in _INVALID:
                        raise
                else:
                    self._dialects[bool(prompt.images)] = dialect
                    self._warn_of_differences(dialect, prompt)
                    return choice
            else:  # the endpoint exists, and refuses even the plainest request
                break
        raise errors[-1]

    def _candidates(self, path: str) -> Iterator[_Dialect]:
        settings = {name: getattr(self.config, name) or neutral for name, neutral in _EXTRA_SETTINGS.items()}
        for_vllm = settings | {"top_k": settings["top_k"] or -1, "stop_token_ids": self._stops}
        for_vllm |= {"skip_special_tokens": False, "return_token_ids": True}
        # `transformers serve` decodes greedily unless the model's own config says otherwise.
        generation = settings | {"min_p": settings["min_p"] or None, "do_sample": True, "eos_token_id": self._stops}
        if path == TEXT:
            yield _Dialect(path, True, for_vllm)
        for extra in (for_vllm, {"generation_config": json.dumps(generation)}, {}):
            yield _Dialect(path, False, extra)

    def _warn_of_differences(self, dialect: _Dialect, prompt: _Prompt) -> None:
        report, fix = self.job.writer.report, "Take the result as an estimate, or probe without `--server`."
        unsent = [
            name for name, neutral in _EXTRA_SETTINGS.items() if getattr(self.config, name) not in (None, neutral)
        ]
        if unsent and not dialect.extra:
            names = join_words((f"`{name}`" for name in unsent), "and")
            report(SERVER_MATCHES.warn(f"The server does not take {names}, and samples without.", fix=fix))
        if dialect.path == CHAT and (self.job.spec.chat_template or self.trainer.chat_template_kwargs):
            message = "Prompts go to the server's chat endpoint, so it applies its own chat template and options."
            report(SERVER_MATCHES.warn(message, fix=fix))
        if (
            prompt.images
            and self.job.spec.vision
            and (self.job.spec.vision.max_pixels or self.job.spec.vision.min_pixels)
        ):
            message = "The server resizes images by its own settings, and not by those in `vision`."
            report(SERVER_MATCHES.warn(message, fix="Start it with the same limits.", field="vision"))

    def _request(self, dialect: _Dialect, prompt: _Prompt) -> tuple[str, dict[str, Any]]:
        config = self.config
        body = {"model": self.options["model"], "max_tokens": config.max_new_tokens, "seed": prompt.seed}
        body |= {"temperature": config.temperature if config.do_sample else 0, "top_p": config.top_p, **dialect.extra}
        if dialect.path == CHAT:
            return CHAT, body | {"messages": self._messages(prompt)}
        return TEXT, body | {"prompt": prompt.ids if dialect.as_ids else self._text(prompt.ids)}

    def _text(self, ids: list[int]) -> str:
        """The prompt without the BOS token that the server's tokenizer will add again."""
        bos = [self.tokenizer.bos_token_id]
        is_added = ids[:1] == bos == self.tokenizer("a")["input_ids"][:1]
        return str(self.tokenizer.decode(ids[is_added:], clean_up_tokenization_spaces=False))

    def _messages(self, prompt: _Prompt) -> list[dict[str, Any]]:
        conversation = self._conversations.get(tuple(prompt.ids))
        if conversation is None or self.trainer.tools:
            cause = "takes no images" if prompt.images else "is missing"
            raise ExpspecError(
                f"Text prompts and tool calls need {self.server.url}/{TEXT}, which {cause}.",
                fix="Probe without `--server`." if prompt.images else "Use a server that has it, such as vLLM.",
            )
        images = iter(prompt.images)  # prompts that differ only in their images have the same ids
        return [{"role": each["role"], "content": _content(each["content"], images.__next__)} for each in conversation]

    def _on_rendered(self, encoded: Any, *arguments: Any, **keywords: Any) -> None:
        conversations = arguments[0] if arguments else keywords["conversation"]
        if keywords.get("return_dict") and conversations and isinstance(conversations[0], list):
            for ids, conversation in zip(encoded["input_ids"], conversations, strict=True):
                self._conversations[tuple(map(int, ids))] = conversation

    def _send(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """The answer's first choice, with its `text`."""
        answer = self.server.request(path, body)
        try:
            choice = answer["choices"][0]
            text = choice["text"] if path == TEXT else _message_text(choice["message"])
        except (LookupError, TypeError, AttributeError):
            text = None
        if not isinstance(text, str):
            raise self.server.unreadable(path, answer)
        return dict(choice, text=text)

    def _completion_ids(self, choice: dict[str, Any]) -> list[int]:
        """The server's own ids, or else those of its text. They end in a stop token, unless they were truncated."""
        ids = choice.get("token_ids")
        if not (isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)):
            ids = self.tokenizer.encode(choice["text"], add_special_tokens=False)
        if (end := next((index for index, token in enumerate(ids) if token in self._stops), None)) is not None:
            return list(ids[: end + 1])
        is_truncated = choice.get("finish_reason") == "length" and ids
        return list(ids) if is_truncated else [*ids, self.tokenizer.eos_token_id]


def _message_text(message: dict[str, Any]) -> Any:
    """A server with a reasoning parser takes the reasoning out of the text, where rewards expect it."""
    reasoning, content = message.get("reasoning_content") or message.get("reasoning"), message.get("content")
    if not reasoning:
        return content or ""
    return f"<think>{reasoning}" + (f"</think>{content}" if content else "")


def _content(content: Any, next_image: Callable[[], Any]) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "image_url", "image_url": {"url": _data_url(next_image())}}
        if part["type"] == "image"
        else {"type": "text", "text": part["text"]}
        for part in content
    ]


def _data_url(image: Any) -> str:
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
