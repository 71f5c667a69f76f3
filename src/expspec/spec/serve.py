"""The `serve` section: how the trained model is served, and the gates that the server must pass.

Nothing here is pinned or part of the digest. A gate result holds the hashes of what it tested instead.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from expspec.spec.base import Count, LocalPath, Many, Positive, Section, setting
from expspec.spec.site import Text, Variable

Device = Annotated[str, AfterValidator(lambda name: "cpu" if name.lower() == "cpu" else name.upper())]


def _url_path(value: str) -> str:
    if not value.startswith("/") or value.startswith("//") or not value.isascii() or not value.isprintable():
        raise ValueError("must be a path on the server, such as /health")
    return value


class Gates(Section):
    """What `expspec serve` demands. Every reply must also parse and not be empty, and the server stay healthy."""

    startup_seconds: Positive = setting(600.0, doc="The server is healthy within this time.", le=86_400)
    requests: Count = setting(8, doc="The number of chat requests to send.", le=100_000)
    concurrency: Count = setting(1, doc="Requests in flight at once.", le=512)
    seconds: Positive = setting(600.0, doc="All requests are answered within this time.", le=86_400)
    prompt: Annotated[Text, Field(min_length=1)] = setting(
        "Say hello.", doc="The user's message. The spec's system prompt, if it has one, goes first."
    )
    images: Many[LocalPath] = setting((), doc="Image files that each request carries, before the text.")
    max_completion_tokens: Count = setting(64, doc="The longest reply.")
    reply: Literal["text", "json"] = setting("text", doc="`json`: the text of each reply must itself parse as JSON.")


class Serve(Section):
    """A server on loopback: vLLM, or the one that `command` starts."""

    device: Device | None = setting(None, doc="`cpu`, or the GPU that serves. Default: `target.device`.")
    tensor_parallel: Count = setting(1, doc="GPUs that share the model in vLLM.", le=1024)
    quantize: Literal["fp8"] | None = setting(None, doc="Have vLLM quantise the weights as it loads them.")
    max_tokens: Count | None = setting(None, doc="vLLM's context, prompt and reply together. Default: the model's.")
    max_images: Count | None = setting(None, doc="The most images that vLLM takes in one request.")
    scheduling: Literal["sync", "async"] | None = setting(None, doc="vLLM's scheduling. Default: vLLM's choice.")
    memory_share: float | None = setting(None, doc="The share of each GPU's memory that vLLM takes.", gt=0, le=1)
    adapter: Literal["merged", "separate"] = setting(
        "merged", doc="For a LoRA run: serve the proven merge, or the adapter on top of its base."
    )
    args: Many[Text] = setting((), doc="More arguments for `vllm serve`, one word an item.")
    command: Many[Text] = setting(
        (),
        doc="Another OpenAI-compatible server, in place of vLLM: one word an item, run in the spec's folder. "
        "`{model}`, `{base}`, `{name}`, `{host}` and `{port}` are filled in.",
    )
    proxy: Many[Text] = setting(
        (),
        doc="A program in front of the server, through which the gates go. It listens on `{host}` and `{port}`, "
        "and finds the server at the URL `{upstream}`.",
    )
    code: Many[LocalPath] = setting(
        (), doc="Files and folders of serving code, besides the files that `command`, `proxy` and `args` name."
    )
    model_name: Text | None = setting(
        None, doc="The model that requests ask for. Default: `{name}`, or `{model}` if `command` has no `{name}`."
    )
    health: Annotated[str, AfterValidator(_url_path)] = setting("/health", doc="The path that answers 200 when ready.")
    port: Count | None = setting(None, doc="The port. Default: 8000 in serve.sh, a free one for the gates.", le=65535)
    offline: bool = setting(True, doc="Keep the server's Hugging Face libraries off the network.")
    env: dict[Variable, Text] = setting({}, doc="Environment variables for the server. The values are plain text.")
    gates: Gates = setting(Gates.model_construct(), doc="What the server must show.")
