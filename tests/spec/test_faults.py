import pytest

from expspec.spec.loader import load
from support.cli import expspec


def test_the_rendered_error(specs):
    result = expspec("validate", specs.edited("group_size: 8", "num_generations: 8"))
    assert result.code == 1
    assert result.out == (
        "FAIL  spec.yaml has 1 error.\n"
        "\n"
        "spec.yaml:17:3  error  key-known\n"
        "   17 |   num_generations: 8\n"
        "      |   ^^^^^^^^^^^^^^^\n"
        "There is no key `num_generations` in `grpo`.\n"
        "That is TRL's name for `grpo.group_size`; use that.\n"
    )


def test_all_errors_come_in_one_go_in_the_order_of_the_file(specs):
    text = specs.clean.replace("name: clean", "nmae: clean").replace("2.0e-7", "fast").replace("bf16-mixed", "bf61")
    text = text.replace("group_size: 8", "group_size: 0") + "sft: {}\ntrl: {adam_beta1: x, beta: 1}\n"
    faults = specs.faults(specs.write(text))
    assert [(fault.line, fault.column, fault.field, fault.rule) for fault in faults] == [
        (2, 1, "nmae", "key-known"),
        (12, 18, "train.learning_rate", "value-valid"),
        (14, 14, "train.precision", "value-valid"),
        (17, 15, "grpo.group_size", "value-valid"),
        (23, 1, "sft", "key-known"),
        (24, 19, "trl.adam_beta1", "value-valid"),
        (24, 22, "trl.beta", "trl-key-not-shadowing"),
    ]
    assert all(fault.fix and fault.snippet for fault in faults)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("learning_rate", "learning_rte", "Did you mean `learning_rate`?"),
        ("learning_rate", "Learning-Rate", "Did you mean `learning_rate`?"),
        ("learning_rate", "lr", "Did you mean `learning_rate`?"),
        ("steps: 4041", "max_steps: 4", "TRL's name for `train.steps`"),
        ("steps: 4041", "stpes: 4", "Did you mean `steps`?"),
        ("  steps: 4041\n", "", "Add `steps` or `epochs`."),
        ("steps: 4041", "steps: 4\n  epochs: 1", "Both `steps` and `epochs`"),
        ("steps: 4041", "steps: 2.5", "`train.steps` must be a whole number, not `2.5`."),
        ("steps: 4041", "steps: true", "must be a whole number"),
        ("steps: 4041", "steps: 1.000", "must be written as 1 or as 1000"),
        ("steps: 4041", "steps: 1e400", "is too large"),
        ("steps: 4041", "steps: 4\n  warmup_ratio: 5%", "0.05 for 5%"),
        ("steps: 4041", "steps: 4\n  adam_beta1: 0.9", "move it under `trl:`"),
        ("2.0e-7", "2,0e-7", "Write a decimal point"),
        ("2.0e-7", ".nan", "must be a number"),
        ("2.0e-7", "inf", "must be a finite number"),
        ("2.0e-7", "-1", "must be at least 0"),
        ("bf16-mixed", "bf16-mixd", "Did you mean `bf16-mixed`?"),
        ("bf16-mixed", "none", "`train.precision` must be fp32, bf16-mixed"),
        ("expspec: 1", "expspec: 2", "needs a newer expspec"),
        ("name: clean\n", "", "`name` is required."),
        ("", "temperature: 0.7\n", "It belongs at `grpo.temperature`."),
        ("", "max_prompt_length: 7\n", "TRL no longer truncates prompts."),
        ("", "prompt: system.txt\n", "Write `{path: system.txt}`"),
        ("repo: org/model", "repo: org/model\n  path: base", "exactly one of `repo`, `git` and `path`"),
        ("repo: org/model", "repo: org/model\n  file: ../up", "must be a path inside the repository"),
        ("rewards.py:correct", "rewards.correct", "must have the form file.py:name"),
        ("", "trl: {adam_beat1: 0.9}\n", "Did you mean `adam_beta1`?"),
        ("", "trl: {num_generation: 4}\n", "Did you mean `grpo.group_size`?"),
        ("", "trl: {packing_strategy: bfd}\n", "GRPOConfig has no `packing_strategy`"),
        ("", "trl: {learning_rate: 1}\n", "would override the typed field `train.learning_rate`"),
        ("", "trl: {model_init_kwargs: {torch_dtype: float16}}\n", "typed field `train.precision`"),
        ("", "trl: {output_dir: out}\n", "--run-dir"),
        ("", "trl: {importance_sampling_level: word}\n", "must be sequence or token, not `word`"),
        ("", "trl: {tf32: 2}\n", "must be true or false or null"),
        ("", "trl: {ddp_timeout: 1.5}\n", "must be a whole number"),
        ("", "trl: {adam_beta1: nan}\n", "must be a number"),
        ("", "trl: [a]\n", "must be a mapping"),
        ("", "name: again\n", "`name` is already set on line 2."),
        ("", "---\nname: b\n", "A second YAML document"),
        ("", "x-a: !!python/object/apply:print [1]\n", "has no meaning in a spec"),
        ("", "x-a: *nowhere\n", "The anchor &nowhere is not defined"),
        ("", "x-a: &a [*a]\n", "The anchor &a is not defined"),
        ("", "x-a: [4,041]\n", "4,041 could be one number or two values"),
        ("", "x-a: {<<: text}\n", "merges mappings only"),
        ("", "description: {{ name }}\n", "A key must be a name."),
        ("", "description: a: b\n", "Quote a value that contains `: `"),
        ("", "description: \x07\n", "control character '\\x07'"),
        ("", "<<<<<<< HEAD\nseed: 1\n=======\nseed: 2\n>>>>>>> other\n", "merge conflict"),
        ("  device", "\tdevice", "indented with a tab"),
        ("expspec: 1", "```yaml\nexpspec: 1", "a Markdown fence"),
    ],
)
def test_one_mistake_gets_one_message(specs, old, new, said):
    (fault,) = specs.faults(specs.edited(old, new))
    assert said in f"{fault.message} {fault.fix}"
    assert (fault.file, bool(fault.line)) == ("spec.yaml", True)


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "empty"), (b"# only\n", "empty"), (b"- a\n", "must be a mapping"), (b"a: 1\nb: caf\xe9\n", "0xe9")],
)
def test_files_that_are_no_spec(specs, content, said):
    (fault,) = specs.faults(specs.write(content))
    assert said in fault.message


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_an_unreadable_file_is_exit_2(specs, name):
    result = expspec("validate", name)
    assert (result.code, "Cannot read" in result.err) == (2, True)


@pytest.mark.parametrize(
    "line",
    [
        "trl: {hub_token: SECRET}",
        "description: use SECRET here",
        "seed: SECRET",
        "SECRET: 1",
        "code: {git: 'https://me:SECRET@example.invalid/r.git'}",
        "trl: {hub_token: SECRET",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_credential_is_refused_and_never_shown(specs, line, flags):
    secret = "hf_" + "aB3" * 12
    result = expspec("validate", specs.edited("", line.replace("SECRET", secret) + "\n"), *flags)
    assert (result.code, secret[:20] in result.text) == (1, False)


def test_a_key_named_like_a_credential(specs):
    def with_args(args):
        return specs.edited(':correct"', f':correct"\n      args: {args}')

    assert [fault.rule for fault in specs.faults(with_args("{api_key: plain-words}"))] == ["no-secret-in-spec"]
    assert len(load(with_args("{api_key_env: judge_key_2, password: $JUDGE_PASSWORD}")).spec.grpo.rewards[0].args) == 2
    assert (
        load(specs.edited("train.jsonl", "train.jsonl\n    columns: {secret: hidden_word}")).spec.data.train[0].columns
    )


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"rewards.py:correct"', '"rewards.py:correct"\n      llm: judge', "write `args: {llm: …}`"),
        ('"rewards.py:correct"', '"rewards.py:correct"\n      temperature: 0', "write `args: {temperature: …}`"),
        ('"rewards.py:correct"', '"rewards.py:correct"\n      wieght: 2', "Did you mean `weight`?"),
        ("path: train.jsonl", "path: train.jsonl\n    fileset: x", "The keys here are"),
        ("path: train.jsonl", "path: train.jsonl\n    name: x", "The keys here are"),
        ("", "trains_on: x\n", "The keys here are"),
        ("", "modeled: x\n", "The keys here are"),
        ("steps: 4041", "steps: 4\n  num_warmup_steps: 1", "Did you mean `warmup_steps`?"),
    ],
)
def test_a_suggestion_is_made_only_where_it_is_likely(specs, old, new, said):
    (fault,) = specs.faults(specs.edited(old, new))
    assert said in fault.fix
