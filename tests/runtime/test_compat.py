"""The adapter is the only code that knows the stack's internals, and what it declares of them is true."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import transformers
import trl
from datasets import Dataset

import expspec
from expspec.core.discovery import modules_of
from expspec.runtime.assembly import FEATURE_ORDER
from expspec.runtime.compat import check, types
from expspec.runtime.job import Feature
from support.project import pairs, prompts
from support.runs import train
from support.teachers import TEACHERS, with_teachers

SOURCE = Path(expspec.__file__).parent
PUBLIC_MODULES = {"trl.rewards", "accelerate.utils", "transformers.image_utils"}
OF_PYTHON = {"_exit", "_asdict", "_replace", "_getframe", "_fields", "_clear", "_run_exitfuncs"}


def is_private(name):
    return bool(re.fullmatch(r"_[a-z]\w*|__compatible_ops__", name)) and name not in OF_PYTHON


@pytest.fixture(scope="module")
def trainer_privates():
    sources = (inspect.getsource(kind) for kind in (trl.SFTTrainer, trl.GRPOTrainer, transformers.Trainer))
    return {name for source in sources for name in re.findall(r"(?:self\.|def )(_[a-z]\w*)", source)}


def foreign_names(source, trainer_privates):
    """Private names that a module uses and does not define, a trainer's that a mixin uses, and helper modules."""
    tree, found = ast.parse(source), set()
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.target.id for n in nodes if isinstance(n, ast.AnnAssign) and isinstance(n.target, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            found |= {node.attr} - own
        elif isinstance(node, ast.Call):
            found |= {keyword.arg or "" for keyword in node.keywords} - own
            if ast.unparse(node.func) in ("getattr", "setattr", "hasattr", "listen"):
                found |= {str(argument.value) for argument in node.args[1:2] if isinstance(argument, ast.Constant)}
        elif isinstance(node, ast.ClassDef) and node.name.endswith("Mixin"):
            found |= set(re.findall(r"\w+", ast.unparse(node))) & trainer_privates
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    helpers = {module for module in modules if re.match(r"(trl|transformers|accelerate)\.", module or "")}
    return set(filter(is_private, found)) | helpers - PUBLIC_MODULES


def test_only_compat_names_a_private_attribute_or_helper_of_the_stack(trainer_privates):
    files = [path for path in SOURCE.rglob("*.py") if "compat" not in path.relative_to(SOURCE).parts]
    in_job = [path for path in files if re.search(r"runtime(/|\.py)", path.relative_to(SOURCE).as_posix())]
    found = {path.name: foreign_names(path.read_text(), trainer_privates) for path in in_job}
    assert len(in_job) > 50 and {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "trainer._metrics['train']",
        "getattr(model, '_orig_mod', model)",
        "listen(trainer, '_get_grad_norm', print)",
        "trainer.save_model(folder, _internal_call=True)",
        "from trl.trainer.utils import pad",
        "class NewMixin:\n    def _calculate_rewards(self): ...",
        "class NewMixin:\n    def count(self): return self._step",
    ],
)
def test_that_check_sees_each_way_of_naming_one(source, trainer_privates):
    assert len(foreign_names(source, trainer_privates)) == 1


def test_the_installed_stack_has_all_that_the_adapter_needs():
    assert check.require(check.NEEDS) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("del trl.GRPOTrainer._calculate_rewards", "`GRPOTrainer._calculate_rewards` is missing"),
        ("trl.GRPOTrainer._generate = lambda self, batch: None", "`GRPOTrainer._generate` takes (batch), not (prompts"),
        ("del trl.GRPOConfig.__dataclass_fields__['beta']", "GRPOConfig has no argument `beta`"),
    ],
)
def test_a_changed_trl_is_refused_before_a_model_is_loaded(project, change, named):
    no_model = "import transformers; transformers.PreTrainedModel.from_pretrained = None"
    (failure,) = train(project.spec("grpo"), before=f"import trl; {change}; {no_model}").verify().findings("fail")
    assert failure["rule"] == "stack-supported" and named in failure["message"]


def missing_from(live, declared):
    names = {name for base in declared.__mro__ for name in vars(base).get("__annotations__", {})}
    return {name for name in names if not hasattr(live, name)}


def test_real_trainers_have_the_declared_attributes(tiny_model, tmp_path):
    usual = {"use_cpu": True, "bf16": False, "report_to": []}
    sft = trl.SFTTrainer(str(tiny_model), trl.SFTConfig(tmp_path, **usual), train_dataset=Dataset.from_list(pairs(8)))
    grpo = trl.GRPOTrainer(str(tiny_model), len, trl.GRPOConfig(tmp_path, **usual), Dataset.from_list(prompts(8)))
    assert missing_from(grpo, types.GrpoTrainer) == {"vllm_generation"}  # only with vLLM
    for live, declared in [
        (sft, types.SftTrainer),
        (sft.args, types.SftArguments),
        (grpo.args, types.GrpoArguments),
        (sft.state, types.State),
        (sft.control, types.Control),
        (sft.accelerator, types.Accelerator),
    ]:
        assert missing_from(live, declared) == set(), declared


def test_every_feature_has_its_place_in_the_order():
    modules_of("expspec.runtime.setup"), modules_of("expspec.runtime.probe"), modules_of("expspec.features")
    defined = {f"{kind.__module__}:{kind.__name__}".removeprefix("expspec.") for kind in Feature.__subclasses__()}
    assert defined == set(FEATURE_ORDER)


NOTE_WHAT_IS_LOADED = """
import sys, expspec.runtime.training as training
_export = training._export
def export(job, trainer):
    print("mixins:", *(kind.__name__ for kind in type(trainer).__mro__ if kind.__name__.endswith("Mixin")))
    print("features:", *sorted({name.split(".")[2] for name in sys.modules if name.startswith("expspec.features.")}))
    _export(job, trainer)
training._export = export
"""


def test_a_job_loads_only_the_features_that_its_spec_uses(project):
    plain = train(project.spec("sft", {"train.steps": 1}), before=NOTE_WHAT_IS_LOADED)
    assert "features:\n" in plain.log, plain.log
    changes = TEACHERS | {"grpo.dynamic_sampling": {"max_retries": 1}, "train.steps": 1}
    run = train(with_teachers(project).spec("grpo", changes, name="taught.yaml"), before=NOTE_WHAT_IS_LOADED)
    assert "features: dapo distillation\n" in run.log, run.log
    assert "mixins: OneDeviceMixin DynamicSamplingMixin DistillationMixin GrpoMixin" in run.log
