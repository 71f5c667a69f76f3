"""What leaves the digest alone, which includes every way of saving the same spec, and what moves it."""

import codecs
import json

import pytest
import yaml

from expspec.spec.loader import load, restored, stored

REVISION = '"' + "1234567890" * 4 + '"'


def digest(path):
    return load(path).digest


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: f"%YAML 1.2\n---\n{text}...\n",
        lambda text: f"---\n{text}---\n",
        lambda text: text.replace("\n", "  # note\n\n"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.replace("\ntrain:", "\n\t\ntrain:"),
        lambda text: text.replace(": ", ":\t"),
        lambda text: text.replace("  ", "    ").replace("- function", "-   function"),
        lambda text: text.rstrip(),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("  device", "\xa0\xa0device"),
        lambda text: text.replace("name: ", "name:\xa0"),
        lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True),
        lambda text: yaml.safe_dump(yaml.safe_load(text), default_style='"'),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    ],
)
def test_saving_another_way(specs, save):
    assert load(specs.write(save(specs.clean))).spec == load(specs.edited(name="clean.yaml")).spec


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("2.0e-7", rate) for rate in ("2e-7", '"2e-7"', "2E-07", "0.0000002", "+.2e-6")),
        *(("4041", steps) for steps in ("4,041", "4_041", "4 041", "'4041'", "4041.0", "4.041e3")),
        *(("false", word) for word in ("no", "No", "off", "FALSE", '"false"')),
        *(("bf16-mixed", word) for word in ("BF16-Mixed", "bf16_mixed", "~", "")),
        (REVISION, REVISION.strip('"')),
        ("ab" * 32, "AB" * 32),
        ("ab" * 32, "sha256:" + "ab" * 32),
        ("method: grpo", "method: GRPO"),
        ("name: clean", "name: 12:00:00\ndescription: no"),
        ("train.jsonl", "moved\\renamed.jsonl\n    rows: 3"),
        ("rewards.py", "lib/scores.py"),
        ("    path: train.jsonl\n   ", "  - path: train.jsonl\n   "),
        ("    - function", "      function"),
        ("group_size: 8", "<<: [{group_size: 8}, {group_size: 2}]"),
        ("grpo:\n  group_size: 8", "x-g: &g {group_size: 2, top_k: 0}\ngrpo:\n  <<: *g\n  group_size: 8"),
        ("group_size: 8", "group_size: 8\n  prompts_per_rollout: 4\n  clip_high: 0.2\n  kl_beta: 0"),
        ("steps: 4041", "steps: 4041\n  batch_size: 32\n  epochs: None\n  save_every: 5"),
        ("H100", "cpu\n  devices_per_node: 2\n  micro_batch_size: 1"),
        ("", "seed: 0\nlora: null\nexpect: {patience: 3}\nstack: {trl: 1.20.0}\n"),
        ("", "logging: {report_to: [WandB]}\n"),
        ("", "logging: {report_to: none}\n"),
        ("", "trl: {logging_steps: 5, adam_beta1: null}\n"),
    ],
)
def test_what_leaves_the_digest_alone(specs, old, new):
    assert digest(specs.edited(old, new, "elsewhere/other.yaml")) == digest(specs.edited())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("lora: {targets: [v, q, q]}", "lora: {targets: [q, v], rank: 8}"),
        ("trl: {adam_epsilon: 1e-8, tf32: yes}", "trl: {tf32: true, adam_epsilon: '0.00000001'}"),
        ("trl: {lr_scheduler_kwargs: {min_lr: 2e-7}}", "trl: {lr_scheduler_kwargs: {min_lr: '2e-7'}}"),
        ("trl: {chat_template_kwargs: {think: no}}", "trl: {chat_template_kwargs: {think: false}}"),
        ("trl: {eval_strategy: no}", "trl: {eval_strategy: 'NO'}"),
    ],
)
def test_two_spellings_of_one_change(specs, first, second):
    assert digest(specs.edited("", first)) == digest(specs.edited("", second)) != digest(specs.edited())


def test_every_change_of_the_experiment_gives_a_new_digest(specs):
    changes = [
        ("", ""),
        ("2.0e-7", "2.0000001e-7"),
        ("steps: 4041", "epochs: 4041"),
        ("bf16-mixed", "bf16"),
        ("org/model", "org/other"),
        ("1234567890", "0234567890"),
        ("abab", "baab"),
        ("cdcd", "dccd"),
        (":correct", ":other"),
        (':correct"', ':correct"\n      weight: 2'),
        (':correct"', ':correct"\n      args: {a: 1}'),
        (':correct"', ':correct"\n      args: {a: "1"}'),
        (':correct"', ':correct"\n      imports: {a.py: abc}'),
        ("train.jsonl", "train.jsonl\n    columns: {prompt: q}"),
        ("train.jsonl", "train.jsonl\n    split: dev"),
        ("group_size: 8", "group_size: 4"),
        ("", "seed: 1"),
        ("", "lora: {}"),
        ("", "lora: {rank: 4}"),
        ("", "trl: {adam_beta2: 0.95}"),
        ("", "prompt: {path: p, sha256: abc}"),
        ("", "chat_template: {path: p, sha256: abc}"),
    ]
    assert len({digest(specs.edited(old, new)) for old, new in changes}) == len(changes)


@pytest.mark.parametrize("commit", ["0" + "1" * 39, "1234e5678" + "0" * 31, "0b" + "1" * 38])
def test_a_commit_that_looks_like_a_number_stays_text(specs, commit):
    assert load(specs.edited(REVISION, commit)).spec.model.revision == commit


def test_the_digest_of_format_1_never_changes(specs):
    assert digest(specs.edited()) == "929b96d3894de7f26f0ff40a954c567e4726dab098c28f7e92de60a75077e640"


def test_a_stored_contract_comes_back_equal(specs):
    contract = load(specs.edited("", "lora: {}\ntrl: {eval_strategy: no, chat_template_kwargs: {a: '1', b: 'true'}}"))
    again = restored(*json.loads(json.dumps(stored(contract))).values(), contract.root, contract.path)
    assert again.entries == contract.entries
