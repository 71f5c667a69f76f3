"""Credentials in a spec are refused, harmless values pass, and whatever loads survives the record."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec import api
from expspec.core.errors import SpecError
from expspec.plan.bundled_files import Carried
from expspec.plan.context import ValidationContext
from expspec.plan.plan import contract_at, make_plan
from expspec.record.writer import RecordWriter
from expspec.runtime.provenance import start_event
from expspec.sources.inputs import Inputs
from expspec.spec import loader
from support.cli import expspec
from support.project import Project
from support.runs import train

KEY = "0123456789abcdef0123456789abcdef01234567"
ARGS = "grpo.rewards.0.args"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("target.env", {"MLFLOW_TRACKING_TOKEN": KEY}),
        ("target.env", {"PGPASSWORD": "hunter2"}),
        ("target.env", {"JUDGE_KEY": KEY}),
        ("target.env", {"AWS_SECRET_ACCESS_KEY": "/" + "aB3dE6f" * 5 + "gH1j"}),
        ("target.env", {"PIP_INDEX_URL": "https://me:hunter2@example.invalid/simple"}),
        ("target.env", {"HEADERS": f"Authorization=Bearer {KEY}"}),
        ("target.setup", [f"export WANDB_API_KEY={KEY}"]),
        ("target.setup", ["DB_PASSWORD='hunter2' ./start.sh"]),
        ("target.setup", [f"wandb login --relogin {KEY}"]),
        ("target.setup", [f"hf auth login --token {KEY}"]),
        ("target.setup", ["curl -s -u me:hunter2 https://example.invalid"]),
        ("target.setup", [f"curl -H 'X-Api-Key: {KEY}' https://example.invalid"]),
        ("target.setup", ["docker login -u me -p hunter2 example.invalid"]),
        ("target.install", f"git+https://{KEY}@example.invalid/e.git@{'a' * 40}"),
        ("serve.args", ["--api-key", KEY]),
        ("serve.command", ["server", f"--hf-token={KEY}"]),
        ("serve.env", {"VLLM_API_KEY": KEY}),
        ("code.git", f"https://{KEY}:x-oauth-basic@example.invalid/e.git"),
        ("data.train.origin", f"https://example.invalid/rows?sig={KEY}"),
        (ARGS, {"judge": {"apiKey": KEY}}),
        (ARGS, {"api_keys": [KEY]}),
        (ARGS, {"token": KEY}),
        (ARGS, {"headers": {"Authorization": f"Token {KEY}"}}),
        ("trl.model_init_kwargs", {"token": KEY}),
    ],
)
def test_a_credential_is_refused_wherever_it_is_and_never_shown(tmp_path, field, value):
    result = expspec("validate", Project(tmp_path).spec("grpo", {field: value}, pin=False), "--offline", "-v")
    assert (result.code, "no-secret-in-spec" in result.out) == (1, True)
    assert not any(secret in result.text for secret in (KEY[:20], "hunter2", "aB3dE6f"))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", "sk-qwen2-5-7b-instruct-grpo"),
        ("description", "The model must never say password=swordfish."),
        ("target.env", {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/key.json", "HF_TOKEN_PATH": "token"}),
        ("target.env", {"OPENAI_API_KEY": "EMPTY", "TOKENIZERS_PARALLELISM": "false", "EOS_TOKEN": "endoftext"}),
        ("target.env", {"CACHE_KEY": KEY, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "SSH_AUTH_SOCK": "/tmp/agent"}),
        ("target.setup", ['export HF_TOKEN="$(cat ~/.token)"', "export WANDB_API_KEY=$KEY", "mkdir -p logs"]),
        ("target.setup", ["git clone https://oauth2:${TOKEN}@example.invalid/r.git", "hf auth login --token $T"]),
        ("target.install", f"git+ssh://git@example.invalid/e.git@{KEY}"),
        ("target.secrets", ["HF_TOKEN", "password"]),
        ("serve.args", ["--tokenizer", "org/Model2Instruct3B", "--revision", KEY, "--max-num-batched-tokens", "8192"]),
        (ARGS, {"token": "</think>", "api_key_env": "JUDGE_KEY", "secret_word": "pineapple", "secret": "banana"}),
        (ARGS, {"answer_key": "ground_truth_v2", "stop_token": "<|im_end|>", "key": "solution", "commit": KEY}),
        ("data.train.columns", {"password": "hidden_word"}),
    ],
)
def test_a_harmless_value_passes(tmp_path, field, value):
    assert api.load(Project(tmp_path).spec("grpo", {field: value}, pin=False)).digest


def test_code_and_prompts_are_judged_as_prose(project):
    harmless = f"token = tokenizer.decode(ids)\nclient = dict(api_key=api_key, password=getpass())\nkey = {KEY!r}\n"
    for source, rules in ((harmless, set()), (f"API_KEY = {KEY!r}\n", {"no-secret-in-spec"})):
        project.write("rewards.py", source + "def odd(**kwargs): ...\n")
        assert project.validate("grpo").rules("fail") == rules


NAMES = st.sampled_from(
    ["api_key_env", "secret_word", "token", "password", "api_key", "key", "x", "message", "finding"]
)
TEXTS = st.sampled_from(["JUDGE_KEY", "apple", "$KEY", "sk-telecom-support-bot-2025", "abc", "/etc/key.json", "nan"])
VALUES = st.recursive(
    TEXTS | st.text(max_size=12) | st.integers(-9, 2**70) | st.floats(allow_nan=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
CHANGES = st.fixed_dictionaries(
    {ARGS: st.dictionaries(NAMES, VALUES, max_size=3)},
    optional={
        "name": TEXTS,
        "description": TEXTS | st.text(max_size=20),
        "model.path": TEXTS,
        "data.train.columns": st.dictionaries(NAMES, TEXTS, max_size=2),
        "target.env": st.dictionaries(NAMES.map(str.upper), TEXTS, max_size=2),
        "target.setup": st.lists(TEXTS, max_size=2),
        "target.attention": st.sampled_from(["sdpa", "eager"]),
        "trl.chat_template_kwargs": st.dictionaries(NAMES, VALUES, max_size=2),
        "grpo.rewards.0.files": st.lists(NAMES, max_size=2),
        "lora": st.just({}) | st.fixed_dictionaries({"alpha": st.floats(0, 64)}),
        "expect.min_score": st.floats(-1, 1),
        "serve.args": st.lists(TEXTS, max_size=2),
    },
)


@pytest.mark.slow
@settings(max_examples=150)
@given(CHANGES)
def test_every_spec_that_loads_survives_the_record(changes):
    with tempfile.TemporaryDirectory(prefix="sk-telecom-support-bot-2025") as folder:
        try:
            contract = api.load(Project(Path(folder)).spec("grpo", changes, pin=False))
        except SpecError:
            return
        plan = make_plan(ValidationContext(contract, Inputs()), Carried())
        writer = RecordWriter(Path(folder))
        writer.write(start_event(plan=plan.to_json(Path(folder))))
        writer.close()
        stored = contract_at(Path(folder))
        assert (stored.spec.model_dump(), stored.entries) == (contract.spec.model_dump(), contract.entries)
        assert (stored.root, stored.spec.target.chooses_attention) == (contract.root, "target.attention" in changes)


def test_arguments_and_folders_that_are_named_like_credentials_train(tmp_path, tiny_model):
    project = Project.create(tmp_path / "sk-telecom-support-bot-2025", tiny_model)
    project.rows("held.jsonl", [{"prompt": [{"role": "user", "content": "w50 w50 w50"}]}])
    changes = {ARGS: {"api_key_env": "JUDGE_KEY"}, "data.eval.path": "held.jsonl", "expect.min_score": -1}
    assert train(project.spec("grpo", changes)).verified().findings("pass", "score-as-expected")


def test_an_exception_that_holds_the_environments_credentials_is_masked(project):
    secrets = {"JUDGE_KEY": "FAKEjudge0123456789abcdef", "DB_PASSWORD": "FAKEcorrecthorsebattery"}
    secrets["DATABASE_URL"] = "postgres://me:FAKE-in-a-url@example.invalid/db"
    text = "'x' * 390 + ' '.join(os.environ[name] for name in ('JUDGE_KEY', 'DB_PASSWORD', 'DATABASE_URL'))"
    project.write("rewards.py", f"import os\ndef odd(completions, **kwargs): raise RuntimeError({text})\n")
    run = train(project.spec("grpo"), env=secrets)
    assert run.verify().json["summary"].startswith("`odd` raised RuntimeError")
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"FAKE" in path.read_bytes()]


def test_a_run_that_was_stored_with_credentials_opens_and_shows_none(project, monkeypatch, tmp_path):
    changes = {"target.env": {"PGPASSWORD": KEY}, "serve.args": ["--api-key", KEY], ARGS: {"passphrase": KEY}}
    changes["data.train.origin"] = f"https://{KEY}@example.invalid/rows"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(loader, "secret_findings", lambda tree: [])
        run = train(project.spec("grpo", changes)).folder
    assert KEY in json.dumps(json.loads((run / "bundle/plan.json").read_text())["spec"])
    other = project.spec("grpo", name="other.yaml")
    for code, *arguments in (
        (0, "verify", run / "bundle", run, "--json"),
        (1, "verify", other, run, "-v"),
        (1, "diff", other, run),
        (1, "diff", run / "bundle", other, "--json"),
        (1, "run", other, "--run-dir", run, "--resume"),
        (0, "audit", run, "--json"),
        (0, "card", run),
        (0, "attest", run),
        (0, "attest", run, "--check"),
        (0, "report", run, "--out", tmp_path / "report.html"),
    ):
        result = expspec(*arguments)
        assert (result.code, KEY[:12] in result.text) == (code, False), (arguments, result.text)
    assert KEY[:12] not in (tmp_path / "report.html").read_text() + (run / "attestation.intoto.json").read_text()
