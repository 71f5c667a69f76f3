"""The `serve` section: how the trained model is served, and the checks (gates) that the server must pass.

Nothing here is pinned or part of the digest. The result of the checks stores the hashes of what it tested instead.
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
    """The checks of `expspec serve`. Also, every reply must parse and be non-empty, and the server stay healthy."""

    startup_seconds: Positive = setting(600.0, doc="The server must be healthy within this time.", le=86_400)
    requests: Count = setting(8, doc="The number of chat requests to send.", le=100_000)
    concurrency: Count = setting(1, doc="Requests in flight at once.", le=512)
    seconds: Positive = setting(600.0, doc="All requests must be answered within this time.", le=86_400)
    prompt: Annotated[Text, Field(min_length=1)] = setting(
        "Say hello.", doc="The user's message. The spec's system prompt, if it has one, goes first."
    )
    images: Many[LocalPath] = setting((), doc="Image files to send with each request, before the text.")
    max_completion_tokens: Count = setting(64, doc="The maximum length of a reply.")
    reply: Literal["text", "json"] = setting("text", doc="`json`: the text of each reply must itself parse as JSON.")


class Serve(Section):
    """A server on localhost: vLLM, or the one that `command` starts."""

    device: Device | None = setting(None, doc="`cpu`, or the GPU that serves. Default: `target.device`.")
    tensor_parallel: Count = setting(1, doc="vLLM's tensor-parallel size.", le=1024)
    quantize: Literal["fp8"] | None = setting(None, doc="Have vLLM quantize the weights as it loads them.")
    max_tokens: Count | None = setting(None, doc="vLLM's context length, for prompt plus reply. Default: the model's.")
    max_images: Count | None = setting(None, doc="The maximum number of images in one request to vLLM.")
    scheduling: Literal["sync", "async"] | None = setting(None, doc="vLLM's scheduling. Default: vLLM's choice.")
    memory_share: float | None = setting(None, doc="vLLM's `gpu_memory_utilization`, a fraction.", gt=0, le=1)
    adapter: Literal["merged", "separate"] = setting(
        "merged", doc="For a LoRA run: serve the verified merged model, or the adapter on top of its base model."
    )
    args: Many[Text] = setting((), doc="More arguments for `vllm serve`, one per list item.")
    command: Many[Text] = setting(
        (),
        doc="Another OpenAI-compatible server, instead of vLLM: one argument per item, run in the spec's folder. "
        "`{model}`, `{base}`, `{name}`, `{host}` and `{port}` are filled in.",
    )
    proxy: Many[Text] = setting(
        (),
        doc="A proxy command that the checks' requests go through. It listens on `{host}` and `{port}`, and forwards "
        "to the URL `{upstream}`.",
    )
    code: Many[LocalPath] = setting(
        (), doc="Files and folders of serving code, besides the files that `command`, `proxy` and `args` name."
    )
    model_name: Text | None = setting(
        None, doc="The model that requests ask for. Default: `{name}`, or `{model}` if `command` has no `{name}`."
    )
    health: Annotated[str, AfterValidator(_url_path)] = setting(
        "/health", doc="The health check path, which returns 200 when ready."
    )
    port: Count | None = setting(None, doc="The port. Default: 8000 in serve.sh, a free one for the gates.", le=65535)
    offline: bool = setting(True, doc="Run the server's Hugging Face libraries in offline mode.")
    env: dict[Variable, Text] = setting({}, doc="Environment variables for the server. The values are plain text.")
    gates: Gates = setting(Gates.model_construct(), doc="The checks that the server must pass.")
