"""Making the random copies of a smoke test: of the model, the teachers, the reward models and the starting adapter.

python -m expspec.runtime.smoke.copies RUN_DIR
"""

import contextlib
import shutil
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.hashing import files_below
from expspec.core.secrets import redact_error
from expspec.core.staging import make_readable, scratch_beside
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.smoke import COPIES, MODEL_SHRINKS
from expspec.record.names import LINEAGE
from expspec.runtime.failures import record_failure
from expspec.runtime.job import Job
from expspec.runtime.smoke.narrowing import candidates
from expspec.sources.hub import model_files
from expspec.spec.model import Spec
from expspec.spec.pins import AdapterSource, ModelSource

_MOST_PARAMETERS = {"cpu": 300e6, "cuda": 2e9}
_OF_THE_WEIGHTS = ("config.json", LINEAGE, "trainer_state.json")


def main(run_dir: Path) -> int:
    job = Job.open(run_dir)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sources = {field: source for field, source in job.plan.contract.pinned.items() if isinstance(source, ModelSource)}
    has_images = bool(job.inputs.with_images or job.spec.vision)
    try:
        with scratch_beside(run_dir / COPIES) as scratch:
            for field, source in sources.items():
                torch.manual_seed(zlib.crc32(field.encode()))  # a teacher must differ from its student
                try:
                    if isinstance(source, AdapterSource):
                        write_adapter_copy(job.path(field), scratch / field, scratch / "model", job.spec)
                        continue
                    size = write_copy(job.path(field), scratch / field, job.spec, with_images=has_images)
                except ExpspecError as error:
                    raise RuleViolation(*(replace(finding, field=field) for finding in error.findings)) from None
                job.writer.say(f"Made a random copy of `{field}`, with {size:,} parameters.")
            make_readable(scratch)
            scratch.replace(run_dir / COPIES)
    except Exception as error:
        record_failure(job, error)
        return 1
    finally:
        job.writer.close()
    return 0


def write_copy(folder: Path, out: Path, spec: Spec, *, with_images: bool = False) -> int:
    """Write a narrow random model with the tokenizer of the one in `folder`, and return its number of parameters.

    Each attempt must run before it is used, so that the job is never blamed for a copy that does not hold together.
    """
    trusted = bool(spec.trl.get("trust_remote_code"))
    try:
        real = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:
        message = f"transformers {transformers.__version__} cannot read the model's config: {redact_error(error)}"
        raise RuleViolation(JOB_RUNS.fail(message, fix="Install a release that knows this model.")) from None
    device = "cuda" if spec.target.device != "cpu" and torch.cuda.is_available() else "cpu"
    sample = _image_prompt(folder, trusted) if with_images and hasattr(real, "vision_config") else None
    values = {key: value for key, value in real.to_dict().items() if key != "quantization_config"}
    causes = []
    for narrow in candidates(values, spec):
        try:
            model = _built(type(real).from_dict(narrow), trusted, _MOST_PARAMETERS[device])
            _try(model.to(device), sample)
        except Exception as error:
            causes.append(redact_error(error))
            continue
        model.to(real.dtype if real.dtype in (torch.bfloat16, torch.float16) else torch.float32).save_pretrained(out)
        _copy_side_files(folder, out)
        return int(model.num_parameters())
    message = f"No shrunken copy of this `{real.model_type}` model would run. The first attempt gave {causes[0]}"
    raise RuleViolation(MODEL_SHRINKS.unverified(message))


def write_adapter_copy(folder: Path, out: Path, base: Path, spec: Spec) -> None:
    """Write a random adapter with the config of the one in `folder`, for the copy of the model in `base`."""
    trusted = bool(spec.trl.get("trust_remote_code"))
    model = _built(transformers.AutoConfig.from_pretrained(base, trust_remote_code=trusted), trusted, float("inf"))
    if spec.tokens:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=trusted)
        tokenizer.add_tokens([*spec.tokens.add, *spec.tokens.add_special])
        if (rows := max(tokenizer.get_vocab().values()) + 1) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.init_lora_weights, config.base_model_name_or_path = True, None
    adapted = peft.get_peft_model(model, config)
    _fill_zeros(adapted)
    adapted.save_pretrained(str(out), save_embedding_layers=False)


def _built(config: Any, trusted: bool, most_parameters: float) -> Any:
    """The model in fp32, of the class that the real one was saved from."""
    name = (config.architectures or [""])[0]

    def build() -> Any:
        if name and hasattr(transformers, name):
            return getattr(transformers, name)(config)
        kind = "ImageTextToText" if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else "CausalLM"
        kind = "SequenceClassification" if name.endswith("ForSequenceClassification") else kind
        return getattr(transformers, f"AutoModelFor{kind}").from_config(config, trust_remote_code=trusted)

    with torch.device("meta"):
        if (size := build().num_parameters()) > most_parameters:
            raise ValueError(f"it still has {size:,} parameters")
    model = build().float().eval()
    _fill_zeros(model)
    return model


def _fill_zeros(model: Any) -> None:
    """A matrix that starts as zeros, such as Gemma 3's projector, would let no gradient through."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)


@torch.no_grad()
def _try(model: Any, sample: Any) -> None:
    inputs = {"input_ids": torch.arange(10, 18)[None]} if sample is None else sample
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    if not model(**inputs)[0].isfinite().all():
        raise ValueError("its output is not finite")
    if model.can_generate():  # with the cache
        model.generate(**inputs, max_new_tokens=2, min_new_tokens=2, do_sample=False)


def _image_prompt(folder: Path, trusted: bool) -> Any:
    """The inputs for one small image, or None if the processor gives none. The job would then report why."""
    with contextlib.suppress(Exception):
        from PIL import Image

        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
        content = [{"type": "image", "image": Image.new("RGB", (64, 64))}, {"type": "text", "text": "?"}]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        return processor.apply_chat_template([{"role": "user", "content": content}], **options)
    return None


def _copy_side_files(folder: Path, out: Path) -> None:
    """The tokenizer, the processor, the templates, any code, and the generation config if the real model has one."""
    (out / "generation_config.json").unlink(missing_ok=True)
    for name in model_files(files_below(folder)):
        if ".safetensors" not in name and name not in _OF_THE_WEIGHTS:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, out / name)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
