import pytest

from support.project import Project
from support.runs import train


@pytest.fixture(scope="session")
def family(tmp_path_factory, tiny_model):
    """Three verified runs: `auxiliary`, `clean`, and the LoRA run `child`, which starts from the first."""
    project = Project.create(tmp_path_factory.mktemp("family") / "project", tiny_model)
    labels = {"data.train.origin": "Uni-GUI desktop", "data.train.licence": "CC-BY-NC-4.0"}
    runs = {
        "auxiliary": {"role": "auxiliary", "model.lineage": {"data": []}, "data.train.labeller": "gemini", **labels},
        "clean": {"role": "teacher", "seed": 1},
        "child": {"model.path": "auxiliary/model", "lora": {"rank": 2}},
    }
    for name, changes in runs.items():
        spec = project.spec("sft", {"name": name, "train.steps": 2, **changes}, name=f"{name}.yaml")
        train(spec, project / name).verified()
    return project
