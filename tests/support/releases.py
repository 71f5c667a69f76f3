"""One set of small runs that every supported TRL release must get through, with the same numbers.

    python -m support.releases MODEL FOLDER

It writes FOLDER/results.json. A process can import only one TRL, so each other release gets a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from expspec.record.samples import read_samples
from support.cli import expspec
from support.heldout import held_out_rows
from support.project import Project, pairs
from support.runs import in_ranks, killed_at, same_weights, train

CALLBACK = """
import dataclasses, json, datasets, trl, trl.rewards
from expspec.runtime import ExpspecCallback
from expspec.runtime.compat.cpu_kernel import add_cpu_kernel
from support.project import prompts
add_cpu_kernel()  # without it, no script trains on a CPU with TRL 1.15
keys = {{field.name for config in (trl.SFTConfig, trl.GRPOConfig) for field in dataclasses.fields(config)}}
Path({folder!r}, "trl.json").write_text(json.dumps([trl.__version__, sorted(keys), dir(trl.rewards)]))
args = trl.GRPOConfig({folder!r} + "/own", max_steps=2, max_completion_length=8, use_cpu=True, bf16=False, report_to=[])
reward = lambda completion_ids, **_: [ids[0] % 2 for ids in completion_ids]
trainer = trl.GRPOTrainer({folder!r} + "/base", reward, args, datasets.Dataset.from_list(prompts(8)))
trainer.add_callback(ExpspecCallback(trainer))
trainer.train()
trainer.save_model()
"""


def summary(run):
    result = run.verify()
    problems = [f["rule"] for f in result.findings("fail") + result.findings("unverified")]
    return {
        "problems": problems,
        "log": run.log + result.json["summary"],
        "updates": result.json.get("updates"),
        "grad_norms": [step.grad_norm for step in run.record.steps] if run.record else [],
        "samples": [sample.model_dump() for sample in read_samples(run.folder)],
        "scores": [event["mean"] for event in run.record.events("evaluation")] if run.record else [],
    }


def run_all(model, folder):
    project, results = Project.create(folder / "project", model), {}
    project.rows("held.jsonl", held_out_rows(4))
    too_long = [row | {"prompt": [{"role": "user", "content": "w1 " * 20}]} for row in pairs(1)]
    project.rows("pairs.jsonl", pairs(31) + too_long)
    shared = {"data.eval": {"path": "held.jsonl"}, "train.save_every": 2}
    changes = {"sft": {"sft.max_tokens": 8}, "grpo": {"grpo.kl_beta": 0.1, "lora.rank": 4}}
    for method in changes:
        spec = project.spec(method, shared | changes[method], name=f"{method}.yaml")
        whole = train(spec)
        train(spec, project / f"{method}-resumed", before=killed_at(3))
        resumed = train(spec, project / f"{method}-resumed", resume=True)
        results[method], results[f"{method} resumed"] = summary(whole), summary(resumed)
        is_whole = not results[method]["problems"] and not results[f"{method} resumed"]["problems"]
        results[f"{method} resumes exactly"] = is_whole and same_weights(
            whole.folder / "model", resumed.folder / "model"
        )
    dead = {"grpo.rewards": [{"function": "rewards.py:constant", "args": {"value": 0.35}}], "expect.patience": 2}
    results["dead"] = summary(train(project.spec("grpo", dead, name="dead.yaml")))
    in_ranks(CALLBACK.format(folder=str(project.folder)), project / "callback.log")
    audit = expspec("audit", project / "own", "--json")
    results["callback"] = [audit.code, (audit.json.get("updates") or {}).get("effective")]
    results["version"], results["keys"], results["rewards"] = json.loads((project / "trl.json").read_text())
    return results


def run_all_on(release, model, folder):
    """The same with another TRL release, which pip installs over this environment's stack."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder / "trl"]
    subprocess.run([*pip, f"trl=={release}"], check=True, capture_output=True)
    path = [folder / "trl", Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", "support.releases", model, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "results.json").read_text())


if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    (folder / "results.json").write_text(json.dumps(run_all(model, folder)))
