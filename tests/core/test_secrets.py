import pytest

from expspec.core.secrets import MASK, holds_secret, is_secret_name, redact, redact_text

RANDOM = "aB3dE6" * 6


@pytest.mark.parametrize(
    "text",
    [
        *(f"use {prefix}{RANDOM} here" for prefix in ("hf_", "ghp_", "sk-", "glpat-", "wandb_v1_", "Bearer ")),
        f"https://me:{RANDOM}@example.invalid/repo.git",
        f"https://example.invalid/a?x=1&access_token={RANDOM}",
    ],
)
def test_credentials_are_masked_by_their_looks(text):
    assert (RANDOM in redact_text(text), MASK in redact_text(text)) == (False, True)


@pytest.mark.parametrize(
    "text",
    [
        "ab12" * 16,
        "task-with-a-long-name-number-2024",
        "hf_hub_download(repo)",
        "git@example.invalid:org/repo.git",
        "http://localhost:8000/v1",
        "Bearer of bad news",
        "load(pad_token=tokenizer_of_the_model_v2_pad)",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert not holds_secret(text)


def test_names():
    assert all(map(is_secret_name, ["hub_token", "WANDB_API_KEY", "password", "token", "aws_secret_access_key"]))
    assert not any(map(is_secret_name, ["eos_token", "max_tokens", "tokenizer", "secretary"]))


def test_the_environments_credentials_are_masked_whole(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "plain-1234")
    monkeypatch.setenv("B_PASSWORD", "plain-1234-and-more")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/data/models")
    assert redact_text("plain-1234-and-more in /data/models") == f"{MASK} in /data/models"


def test_nested_values():
    value = {"hub_token": "short", "eos_token": "</s>", "inner": [{"note": f"hf_{RANDOM}", "api_key": None}]}
    assert redact(value) == {"hub_token": MASK, "eos_token": "</s>", "inner": [{"note": MASK, "api_key": None}]}
