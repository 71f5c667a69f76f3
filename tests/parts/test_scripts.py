"""Functions that are taken from a training script with `definitions_only`."""

import ast
import json
import textwrap

import pytest

from expspec.core.errors import RuleViolation
from expspec.sources.scripts import definitions_for, require_importable
from support.cli import expspec
from support.runs import same_weights, train

SCRIPT = """
import argparse, not_installed
from trl import GRPOTrainer, RemovedLongAgo

CALLS = []

if __name__ == "__main__":
    options = argparse.ArgumentParser().parse_args()
    dataset = not_installed.load(options.data)
    SCALE = 1 / 8

    def odd(completion_ids, **kwargs):
        CALLS.append(1)
        return [SCALE * sum(token % 2 for token in ids) for ids in completion_ids]

    def shared(completion_ids, **kwargs):
        assert CALLS
        return [0.0] * len(completion_ids)

    def limited(completion_ids, **kwargs):
        return [len(ids) / options.limit for ids in completion_ids]

    trainer = GRPOTrainer(options.model, [odd, shared], train_dataset=dataset)
    trainer.train()
"""
TRAINING = "trainer = SFTTrainer(model, callbacks=[f])\ntrainer.train()\n"


def rewards(*names, **options):
    return {"grpo.rewards": [{"function": f"script.py:{name}", **options} for name in names], "train.steps": 2}


def test_a_scripts_rewards_train_as_they_are(project):
    project.write("script.py", SCRIPT)
    run = train(project.spec("grpo", rewards("odd", "shared", definitions_only=True), name="script.yaml"))
    assert run.verify().code == 0, run.log
    assert same_weights(run.folder / "model", train(project.spec("grpo", {"train.steps": 2})).folder / "model")
    assert expspec("validate", run.spec, "--json").findings("warn") == []
    assert "not-installed" not in json.loads((run.folder / "bundle/plan.json").read_text())["requirements"]


@pytest.mark.parametrize(
    ("changes", "line", "said"),
    [
        (rewards("odd"), 12, '`odd` is defined under `if __name__ == "__main__"`'),
        (rewards("limited", definitions_only=True), 8, "`options`, and so on this line, which reads the script's"),
    ],
)
def test_the_errors_name_the_line(project, changes, line, said):
    project.write("script.py", SCRIPT)
    spec = project.spec("grpo", changes, pin=False)
    (failure,) = expspec("validate", spec, "--json").findings("fail", "function-exists")
    assert said in failure["message"] and (failure["line"], failure["file"][-9:]) == (line, "script.py")


@pytest.mark.parametrize(
    ("source", "trains"),
    [
        (TRAINING, True),
        ("trl.SFTTrainer(model).train()", True),
        (f"def main():\n{textwrap.indent(TRAINING, ' ')}main()", True),
        (f"def main():\n{textwrap.indent(TRAINING, ' ')}if __name__ == '__main__': main()", False),
        ("judge = Judge()\njudge.train()", False),
    ],
)
def test_a_file_that_trains_when_imported_is_refused(tmp_path, source, trains):
    tree = ast.parse(f"def f(): ...\n{source}")
    if trains:
        with pytest.raises(RuleViolation, match="would run its own training"):
            require_importable(tree, "f", tmp_path / "script.py")
    else:
        assert require_importable(tree, "f", tmp_path / "script.py") is None


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("a = 1\nb = a\na += 2\ndef f(): return a, b", (3, 1)),
        ("T = {}\nfor i in range(2): T[i] = i\nT.update(x=1)\ndef f(): return T", {0: 0, 1: 1, "x": 1}),
        ("import heapq\nL = [3, 1]\nheapq.heapify(L)\ndef f(): return L", [1, 3]),
        ("N = 0\ndef setup():\n global N\n N = 5\ndef start(): setup()\nstart()\ndef f(): return N", 5),
        ("R = []\ndef add(g): R.append(g.__name__)\n@add\ndef one(): ...\ndef f(): return R", ["one"]),
        ("import random\nrandom.seed(3)\nX = random.randrange(1000)\ndef f(): return X", 243),
        ("data = boom()\ndef f(data=2): return [data for boom in [1]]", [2]),
        ("NAME = 'a'\nboom(NAME)\nL = [1]\nprint(L, boom())\ndef f(): return NAME, L", ("a", [1])),
        ("import os\nos.makedirs(boom().folder)\ndef f(): return os.sep", "/"),
        ("try:\n import not_installed as m\nexcept ImportError:\n m = None\ndef f(): return m", None),
        ("def make(n): return lambda: n\nf = make(4)\nf.label = boom if False else 1", 4),
        ("from __future__ import annotations\ndef f(x: Missing = 1): return x", 1),
        ("class A:\n n = 1\nA.n = 2\ndef f(): return A.n", 2),
    ],
)
def test_the_function_sees_what_it_would_as_the_script_trains(source, value):
    after = "T = L = a = None\nupload(f)\n"
    module = {}
    exec(compile(definitions_for(ast.parse(f"{source}\n{TRAINING}{after}"), {"f"}, "s.py"), "s.py", "exec"), module)
    assert module["f"]() == value


@pytest.mark.parametrize(
    "source",
    [
        f"def f(): return trainer.state\n{TRAINING}",
        "import sys\nN = int(sys.argv[1])\ndef f(): return N",
        f"C = {{}}\ndef f(): return C\ndef main():\n C['n'] = 1\n{textwrap.indent(TRAINING, ' ')}main()",
    ],
)
def test_what_cannot_be_had_without_the_script_is_refused(source):
    with pytest.raises(RuleViolation, match="`f` depends on"):
        definitions_for(ast.parse(source), {"f"}, "s.py")


@pytest.mark.parametrize(("outer", "definitions_only"), [("def main()", False), ("class main", True)])
def test_a_function_inside_main_is_explained(project, outer, definitions_only):
    project.write("script.py", f"{outer}:\n    def odd(**kwargs): ...\n")
    spec = project.spec("grpo", rewards("odd", definitions_only=definitions_only), pin=False)
    (failure,) = expspec("validate", spec, "--json").findings("fail", "function-exists")
    assert failure["message"] == "`odd` is defined inside `main`, so it cannot be imported."
