"""Each supported architecture's gradients on split rows, without a trainer."""

import json

import pytest

from expspec.core.errors import RuleViolation
from expspec.plan.layer_types import GATED_DELTANET
from expspec.plan.rules.sequence_parallel import VISION_LANGUAGE_MODELS
from support.engines import require
from support.models import build
from support.runs import in_ranks
from support.split_rows import MODELS

ROUNDING = 1e-4


def errors_of(folder, ranks, *arguments, before="", **keywords):
    require("deepspeed")
    source = f"""{before}
import json
from support.split_rows import largest_errors
errors = largest_errors(*{arguments!r}, **{keywords!r})
if os.environ["RANK"] == "0":
    Path({str(folder)!r}, "errors.json").write_text(json.dumps(errors))
"""
    assert in_ranks(source, folder / "log", ranks) == [0] * ranks, (folder / "log").read_text()[-3000:]
    return json.loads((folder / "errors.json").read_text())


def test_every_model_type_that_the_rule_allows_by_name_is_tested_here():
    assert {*GATED_DELTANET, *VISION_LANGUAGE_MODELS} <= MODELS.keys()


@pytest.mark.slow
def test_each_architecture_has_the_gradients_of_unsplit_rows(tmp_path):
    """The longer row is cut inside a chunk of the delta rule, and the shorter leaves the second rank only padding."""
    errors = errors_of(tmp_path, 2, list(MODELS), [[151, 40]])
    assert errors == dict.fromkeys(MODELS, pytest.approx(0, abs=ROUNDING))


@pytest.mark.slow
def test_the_convolution_reaches_across_parts_that_are_shorter_than_its_kernel(tmp_path):
    assert errors_of(tmp_path, 4, ["qwen3_5_text"], [[3], [7, 5], [70]])["qwen3_5_text"] < ROUNDING


@pytest.mark.slow
def test_packed_rows_stay_apart(tmp_path):
    """The cut is at token 13, one token into the third row, and the last row is followed by padding."""
    errors = errors_of(tmp_path, 2, ["qwen3_5", "qwen3_next"], [[5, 7, 9, 4]], packed=True)
    assert max(errors.values()) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "Split.tokens_before = lambda self, tensor, count: tensor[:, :count] * 0",
        "Split.to_heads = Split.to_tokens = lambda self, tensor: tensor",
    ],
    ids=["convolution", "delta rule"],
)
def test_the_comparison_fails_without_either_exchange(tmp_path, fault):
    before = f"from expspec.runtime.engine.linear_attention import Split; {fault}"
    assert errors_of(tmp_path, 2, ["qwen3_5_text"], [[151, 40]], before=before)["qwen3_5_text"] > 0.05


def test_the_job_refuses_layers_that_only_the_loaded_config_shows():
    """MiniMax's config.json need not list its lightning-attention layers."""
    from expspec.runtime.engine.ulysses import adapt_model

    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
    with pytest.raises(RuleViolation, match=r"In 1 of the model's 2 layers \(`linear_attention`\)"):
        adapt_model(build({"model_type": "minimax", **sizes}))
    assert adapt_model(build({"model_type": "llama", "num_attention_heads": 2, **sizes})) is False
