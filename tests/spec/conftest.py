import pytest

from expspec.core.errors import SpecError
from expspec.spec.loader import load

CLEAN = f"""expspec: 1
name: clean
method: grpo
model:
  repo: org/model
  revision: "{"1234567890" * 4}"
data:
  train:
    path: train.jsonl
    sha256: "{"ab" * 32}"
train:
  learning_rate: 2.0e-7
  steps: 4041
  precision: bf16-mixed
  activation_checkpointing: false
grpo:
  group_size: 8
  rewards:
    - function: "rewards.py:correct"
      sha256: "{"cd" * 32}"
target:
  device: H100
"""


class Specs:
    """Writes a clean spec, which names no file that exists, with some of its text replaced."""

    clean = CLEAN

    def __init__(self, folder):
        self.folder = folder

    def write(self, content, name="spec.yaml"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def edited(self, old="", new="", name="spec.yaml"):
        """Without `old`, `new` is added at the end."""
        assert old in CLEAN
        return self.write(CLEAN.replace(old, new, 1) if old else CLEAN + new, name)

    def faults(self, path):
        with pytest.raises(SpecError) as raised:
            load(path)
        return list(raised.value.findings)


@pytest.fixture
def specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Specs(tmp_path)
