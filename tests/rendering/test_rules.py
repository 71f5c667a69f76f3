"""What `validate` says of rendered rows: each rule where it fires, and where it must not."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from expspec import api
from expspec.plan import validation
from expspec.plan.rendering import trl_templates
from expspec.sources.sample import Sampler
from support.project import TEMPLATE, pairs, prompts

NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
RAISES = "{% for m in messages if m.role == 'system' %}{{ raise_exception('no system role') }}{% endfor %}" + TEMPLATE
STRIPS = TEMPLATE.replace("{% generation %}{{ m.content }}", "{% generation %}{{ m.content.split('</think>')[-1] }}")
WITH_TOOLS = "{{ tools | tojson }} " + TEMPLATE.replace("{% generation %}", "{% generation %}{{ m.tool_calls }} ")
TOOLS = [{"type": "function", "function": {"name": "w40", "parameters": {}}}]
CALLS = [{"type": "function", "function": {"name": "w40", "arguments": {"w41": 1}}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*turns, **columns):
    return {"messages": [turn("user", "w1 w2"), *turns], **columns}


def check(project, rows=None, template=None, changes=None, method="sft"):
    if rows:
        project.rows("pairs.jsonl" if method == "sft" else "prompts.jsonl", rows)
    if template:
        project.write("base/chat_template.jinja", template)
    project.write("system.txt", "w50 w51")
    return project.validate(method, changes)


def problems(result):
    return [(f["status"], f["rule"]) for f in result.findings() if f["status"] in ("fail", "warn", "deferred")]


def only(result, status, rule):
    assert problems(result) == [(status, rule)]
    return result.findings(status, rule)[0]


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_healthy_rows_raise_nothing_though_the_template_rewrites_their_text(project, method):
    template = TEMPLATE.replace("m.content", "m.content | trim | upper | truncate(5, true, '', 0) | lower")
    result = check(project, template=template, changes={"prompt.path": "system.txt"}, method=method)
    assert problems(result) == [] and result.findings("pass", "rows-render")


@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize("rows_seen", [True, False])
def test_a_pinned_prompt_that_is_dropped_or_rejected_is_refused(project, method, rows_seen):
    project.write("prep.py", "def keep(row):\n    return True\n")
    changes = {"prompt.path": "system.txt"} | ({} if rows_seen else {"data.train.filter.function": "prep.py:keep"})
    for template, rule in ((NO_SYSTEM, "template-keeps-messages"), (RAISES, "rows-render")):
        (finding,) = check(project, template=template, changes=changes, method=method).findings("fail")
        assert (finding["rule"], finding["field"]) == (rule, "prompt")


def test_a_template_that_does_not_parse_is_refused_at_its_line_unless_no_row_needs_it(project):
    finding = only(check(project, template="\n\n{% if %}"), "fail", "rows-render")
    assert finding["file"].endswith("chat_template.jinja") and finding["line"] == 3
    assert problems(check(project, [{"text": "w1 w2"}])) == []


def test_a_template_runs_in_the_sandbox(project):
    finding = only(check(project, template="{{ messages.append(1) }}" + TEMPLATE), "fail", "rows-render")
    assert "unsafe" in finding["message"]


@pytest.mark.parametrize(
    ("odd", "template", "rule"),
    [
        (chat(turn("system", "w3"), turn("assistant", "w4")), RAISES, "rows-render"),
        (chat(turn("system", "w1"), turn("assistant", "w4")), NO_SYSTEM, "template-keeps-messages"),
        (chat(turn("assistant", "w4"), tools=TOOLS), TEMPLATE, "template-shows-tools"),
        (chat(turn("assistant", "w4"), tools="[oops"), TEMPLATE, "rows-render"),
        (chat(turn("user", "w4")), TEMPLATE, "tokens-supervised"),
    ],
)
def test_one_odd_row_among_thousands_is_found_and_named(project, odd, template, rule):
    rows = [chat(turn("assistant", "w3"))] * 4000
    rows[3210] = odd
    assert only(check(project, rows, template, {"sft.loss_on": "assistant"}), "fail", rule)["line"] == 3211


def test_stripped_reasoning_warns_only_where_it_would_be_trained_on(project):
    thought = turn("assistant", "<think> w5 </think> w6")
    only(check(project, [chat(thought)], STRIPS), "warn", "template-keeps-reasoning")
    history = {"prompt": [turn("user", "w1"), thought, turn("user", "w2")], "completion": [turn("assistant", "w3")]}
    assert problems(check(project, [history])) == []
    assert problems(check(project, [chat(thought)], TEMPLATE)) == []
    beside = [chat(turn("assistant", "w6", reasoning="w5", thinking="w5"))]
    only(check(project, beside), "warn", "template-keeps-reasoning")
    assert problems(check(project, beside, TEMPLATE.replace("{{ m.c", "{{ m.thinking }} {{ m.c"))) == []


def test_tools_and_their_calls(project):
    called = chat(turn("assistant", "", tool_calls=CALLS), turn("tool", "w7"), turn("assistant", "w8"))
    only(check(project, [called]), "warn", "template-shows-tools")
    described = {"messages": [turn("user", "Call w40."), turn("assistant", "w4")], "tools": TOOLS}
    assert problems(check(project, [described])) == []
    assert problems(check(project, [called | {"tools": json.dumps(TOOLS)}], WITH_TOOLS)) == []


def test_the_tool_loop_needs_a_template_that_renders_calls(project):
    project.write("tools.py", 'def clock() -> str:\n    """Tell the time."""\n    return "noon"\n')
    changes = {"grpo.tools": [{"function": "tools.py:clock"}]}
    assert only(check(project, changes=changes, method="grpo"), "fail", "template-shows-tools")["field"] == "grpo.tools"
    assert problems(check(project, template=WITH_TOOLS, changes=changes, method="grpo")) == []


def test_parts_that_are_printed_as_python_warn(project):
    only(check(project, [chat(turn("assistant", [{"type": "text", "text": "w3"}]))]), "warn", "template-keeps-messages")


def test_a_generation_prompt_that_the_row_does_not_continue_warns(project):
    template = TEMPLATE.replace("<|assistant|> {% endif %}", "<|assistant|> w9 {% endif %}")
    assert only(check(project, template=template), "warn", "generation-prompt-matches")["line"] == 1
    only(check(project, [{"prompt": "w1 w2", "completion": "3 w4 "}]), "warn", "generation-prompt-matches")
    assert problems(check(project, [{"prompt": "w1 w2", "completion": " w4 "}])) == []


def test_two_bos_tokens_warn(project):
    edit(project / "base/tokenizer_config.json", bos_token="<|bos|>")
    rows, first = [{"text": "<|bos|> w1 w2"}], [{"SpecialToken": {"id": "<|bos|>", "type_id": 0}}]
    assert problems(check(project, rows)) == []
    text, bos = [{"Sequence": {"id": "A", "type_id": 0}}], {"id": "<|bos|>", "ids": [7], "tokens": ["<|bos|>"]}
    adds = {"type": "TemplateProcessing", "single": first + text, "pair": text, "special_tokens": {"<|bos|>": bos}}
    edit(project / "base/tokenizer.json", post_processor=adds)
    only(check(project, rows), "warn", "one-bos-token")


def test_empty_answers_are_counted(project):
    rows = [*pairs(7), *[pairs(1)[0] | {"completion": [turn("assistant", " ")]}] * 2]
    finding = only(check(project, rows), "warn", "answers-not-empty")
    assert (finding["line"], finding["observed"]) == (8, 2)


def test_truncation_warns_when_heavy_and_is_refused_when_nothing_is_left(project):
    long, changes = pairs(1)[0] | {"prompt": [turn("user", "w1 " * 20)]}, {"sft.max_tokens": 12}
    assert problems(check(project, [*pairs(30), long], changes=changes)) == []
    assert (
        "10 of 40 rows"
        in only(check(project, [*pairs(30), *[long] * 10], None, changes), "warn", "rows-fit")["message"]
    )
    only(check(project, [long] * 3000, changes=changes), "fail", "tokens-supervised")
    only(check(project, [*[long] * 3000, *pairs(1)], changes=changes), "warn", "rows-fit")
    assert problems(check(project, [long] * 8, changes=changes | {"trl.truncation_mode": "keep_end"})) == [
        ("warn", "rows-fit")
    ]


def test_a_token_beyond_the_embedding_is_refused_wherever_it_is_unless_the_spec_adds_it(project):
    edit(project / "base/tokenizer_config.json", extra_special_tokens=["<b>"])
    rows = [chat(turn("assistant", "w3 w4"))] * 3000 + [chat(turn("assistant", "w3 w4 w5"))] * 20
    assert problems(check(project, rows)) == []
    rows[2500] = chat(turn("assistant", "<b> 1"))
    finding = only(check(project, rows), "fail", "tokens-have-embeddings")
    assert (finding["line"], finding["observed"]) == (2501, 64)
    assert problems(check(project, rows, changes={"tokens.add_special": ["<b>"]})) == []
    tokenized = [{"input_ids": [8, 9, 1]}] * 3000 + [{"input_ids": [8, 99, 1]}]
    assert only(check(project, tokenized), "fail", "tokens-have-embeddings")["line"] == 3001


def test_wrapped_packing_of_conversations_warns(project):
    changes = {"sft.packing": True, "trl.packing_strategy": "wrapped"}
    only(check(project, changes=changes), "warn", "packed-rows-separate")
    assert problems(check(project, changes={"sft.packing": True})) == []
    assert problems(check(project, [{"text": "w1 w2"}] * 8, changes=changes)) == []


@pytest.mark.parametrize("copied", [True, False], ids=["alike", "zero"])
def test_lora_cannot_teach_a_token_whose_frozen_row_was_never_trained(project, copied):
    assert problems(check(project, changes={"lora.rank": 4})) == []
    weights = load_file(project / "base/model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    rows[1] = rows[2] if copied else torch.zeros_like(rows[1])
    save_file({name: value.clone() for name, value in weights.items()}, project / "changed", {"format": "pt"})
    (project / "changed").replace(project / "base/model.safetensors")
    assert only(check(project, changes={"lora.rank": 4}), "warn", "supervised-tokens-learnable")["observed"] == [1]
    assert not check(project, changes={"lora.train_fully": ["lm_head"]}).findings("warn", "supervised-tokens-learnable")
    assert problems(check(project)) == []


@pytest.mark.parametrize("config", [{"is_encoder_decoder": True}, {}], ids=["encoder-decoder", "classifier"])
def test_a_model_that_is_not_causal_is_refused(project, config):
    name = "T5ForConditionalGeneration" if config else "LlamaForSequenceClassification"
    edit(project / "base/config.json", architectures=[name], **config)
    assert check(project).rules("fail") == {"model-is-causal"}


def test_an_unmarked_template_is_refused_for_the_assistants_loss_and_deferred_without_trl(project, monkeypatch):
    template = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    only(check(project, template=template, changes={"sft.loss_on": "assistant"}), "fail", "tokens-supervised")
    monkeypatch.setattr(trl_templates, "installed", dict.fromkeys)
    only(check(project, changes={"sft.loss_on": "assistant"}), "deferred", "rows-render")


@pytest.mark.parametrize(
    "settings", [{"auto_map": {"AutoTokenizer": ["own.Own", None]}}, {"tokenizer_class": "BertTokenizer"}]
)
def test_a_tokenizer_that_cannot_be_reproduced_is_deferred(project, settings):
    edit(project / "base/tokenizer_config.json", **settings)
    only(check(project, template=RAISES, changes={"prompt.path": "system.txt"}), "deferred", "rows-render")


def test_without_tokenizer_json_the_text_is_still_checked(project):
    (project / "base/tokenizer.json").unlink()
    only(check(project), "deferred", "rows-render")
    result = check(project, template=NO_SYSTEM, changes={"prompt.path": "system.txt"})
    assert result.rules("fail") == {"template-keeps-messages"}


def test_the_context_rule_counts_tokens(project):
    edit(project / "base/config.json", max_position_embeddings=40)
    dense = [*prompts(2000), {"prompt": [turn("user", "w1 " * 30)]}]
    assert only(check(project, dense, method="grpo"), "warn", "context-holds-sequence")["observed"] == 33 + 8
    assert problems(check(project, [*prompts(8), {"prompt": [turn("user", "w" * 500)]}], method="grpo")) == []


def test_memory_is_planned_with_counted_tokens_and_the_micro_batch_does_not_depend_on_them(project):
    edit(project / "base/config.json", hidden_size=4096, intermediate_size=16384, max_position_embeddings=2**17)
    changes = {"target.device": "H100", "train.batch_size": 8, "sft.max_tokens": 2**16}
    counted, report = validation.validate(api.load(project.spec("sft", changes)))
    (project / "base/tokenizer.json").unlink()
    estimated, earlier = validation.validate(api.load(project.spec("sft", changes)))
    assert counted.batch == estimated.batch and counted.batch.micro < 8
    assert "of 128 tokens" in str(report.tables) and "of 65,536 tokens" in str(earlier.tables)


def test_the_sample_is_uniform_and_seeded():
    def drawn():
        sampler = Sampler()
        for line in range(20_000):
            sampler.add(("rows", line, {}), (), 10, 0)
        return [line for _, line, _ in sampler.result().drawn]

    lines = drawn()
    assert len(set(lines)) == 500 and lines == drawn()
    assert np.histogram(lines, bins=5, range=(0, 20_000))[0].min() > 70


def test_validate_and_preview_import_neither_torch_nor_transformers(project):
    project.write("prep.py", "def short(row):\n    return len(row['completion'][0]['content']) < 4\n")
    specs = [project.spec("sft", {"sft.loss_on": "assistant", "lora.rank": 4})]
    specs.append(project.spec("sft", {"data.train.filter.function": "prep.py:short"}, name="filtered.yaml"))
    source = f"""
import contextlib, sys
from expspec.cli import main
for arguments in (["validate", {str(specs[0])!r}], ["preview", {str(specs[1])!r}]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({{"tokenizers", "torch", "transformers", "trl"}} & sys.modules.keys()))
"""
    out = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    assert out.endswith("['tokenizers']\n") and out.count("PASS") == 2
    assert [line.split()[0].rpartition(":")[2] for line in out.splitlines() if "jsonl:" in line] == ["1", "4", "7"]
