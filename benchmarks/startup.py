"""`expspec validate` beside `from trl import GRPOConfig`, the least that a check through TRL itself would cost.

    python benchmarks/startup.py [--repeat 3]

The spec is GRPO on a tiny local model, whose files are hashed and read on every run. Each figure is the best of
--repeat runs, in CPU seconds. Exits with 1 if one spec takes over an eighth of the import, or 100 take longer than it.
The two quick starts load SmolLM2's real tokenizer, which is downloaded once, and may take a sixth of the import.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from audit import cost_of

TESTS = Path(__file__).resolve().parents[1] / "tests"
QUICK_STARTS = [TESTS.with_name("specs") / name for name in ("quickstart.yaml", "quickstart-sft.yaml")]
VALIDATE = [sys.executable, "-m", "expspec", "validate"]
_MAKE = """
import sys
from pathlib import Path
from support.project import Project, make_model
folder = Path(sys.argv[1])
make_model(folder / "model")
Project.create(folder / "project", folder / "model").spec("grpo")
"""


def make_spec(folder):
    """A pinned spec among its files. Another process makes it, so that this one's memory stays small."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    subprocess.run(
        [sys.executable, "-c", _MAKE, folder], env=os.environ | {"PYTHONPATH": path}, check=True, capture_output=True
    )
    return folder / "project/spec.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=3)
    repeat = parser.parse_args().repeat
    with tempfile.TemporaryDirectory() as folder:
        spec = make_spec(Path(folder))
        specs = [spec.with_name(f"{seed}.yaml") for seed in range(100)]
        for seed, path in enumerate(specs):
            path.write_text(f"{spec.read_text()}seed: {seed}\n")
        verdicts = json.loads(cost_of([*VALIDATE, *specs, "--json"]).output)["specs"]
        assert len({each["digest"] for each in verdicts if each["verdict"] == "pass"}) == 100
        one, hundred = cost_of([*VALIDATE, spec], repeat), cost_of([*VALIDATE, *specs], repeat)
        trl = cost_of([sys.executable, "-c", "from trl import GRPOConfig; print('ok')"], repeat)
    assert trl.output == "ok\n", "TRL is not installed"
    print(f"import GRPOConfig   {trl}")
    print(f"validate 1 spec     {one}   {one.cpu / trl.cpu:.3f} of the import (at most 0.125)")
    print(f"validate 100 specs  {hundred}   {hundred.cpu / trl.cpu:.3f} of the import (below 1)")
    missed = one.cpu > trl.cpu / 8 or hundred.cpu >= trl.cpu
    for spec in QUICK_STARTS:
        findings = json.loads(cost_of([*VALIDATE, spec, "--json"]).output)["findings"]
        assert [f["status"] for f in findings if f["rule"] == "rows-render"] == ["pass"], "no rows were tokenized"
        cost = cost_of([*VALIDATE, spec], repeat)
        print(f"{spec.name:20}{cost}   {cost.cpu / trl.cpu:.3f} of the import (at most 0.167)")
        missed |= cost.cpu > trl.cpu / 6
    return missed


if __name__ == "__main__":
    sys.exit(main())
