import pytest

from expspec.spec.loader import load


def child(specs, text):
    specs.edited(name="common/base.yaml")
    return specs.write(f"extends: ../common/base.yaml\n{text}\n", "runs/child.yaml")


def test_a_child_equals_the_spec_written_out(specs):
    contract = load(child(specs, "train: {learning_rate: 1e-3}"))
    assert contract.digest == load(specs.edited("2.0e-7", "1e-3")).digest


def test_paths_are_relative_to_the_file_that_names_them(specs):
    contract = load(child(specs, "prompt: {path: p.txt}"))
    assert contract.local(contract.spec.prompt.path) == specs.folder / "runs/p.txt"
    assert contract.local(contract.spec.data.train[0].path) == specs.folder / "common/train.jsonl"
    assert contract.local(contract.spec.grpo.rewards[0].source_file) == specs.folder / "common/rewards.py"


def test_a_new_location_drops_the_parents_pin_and_a_list_is_replaced(specs):
    spec = load(child(specs, "model: {path: m}\ngrpo: {rewards: [{builtin: think_format_reward}]}")).spec
    assert (spec.model.repo, spec.model.revision, spec.grpo.group_size) == (None, None, 8)
    assert [reward.builtin for reward in spec.grpo.rewards] == ["think_format_reward"]


def test_a_new_revision_drops_what_the_parent_measured(specs):
    specs.edited("", "prompt: {repo: a/b, revision: one, file: p.txt, sha256: abc, bytes: 3}", "base.yaml")
    same, moved = (specs.write(f"extends: base.yaml\nprompt: {{revision: {r}}}", f"{r}.yaml") for r in ("one", "two"))
    assert (load(same).spec.prompt.bytes, load(moved).spec.prompt.bytes) == (3, None)


def test_a_child_may_switch_the_measure_of_length_or_the_method(specs):
    spec = load(child(specs, "method: SFT\ntrain: {epochs: 2, precision: null}")).spec
    assert (spec.grpo, spec.train.steps, spec.train.epochs, spec.train.precision) == (None, None, 2, "bf16-mixed")


def test_an_error_points_into_the_file_that_has_it(specs):
    specs.edited("2.0e-7", "fast", "base.yaml")
    faults = specs.faults(specs.write("extends: base.yaml\nseed: x\n"))
    assert [(fault.file, fault.line) for fault in faults] == [("base.yaml", 12), ("spec.yaml", 2)]


@pytest.mark.parametrize(
    ("parent", "said"),
    [
        ("gone.yaml", "Cannot read gone.yaml"),
        ("[a.yaml, b.yaml]", "must be one path"),
        ("spec.yaml", "cycle: spec.yaml → spec.yaml"),
        ("other.yaml", "cycle: spec.yaml → other.yaml → spec.yaml"),
        ("loop.yaml", "Cannot read loop.yaml"),
    ],
)
def test_a_chain_that_does_not_end_well(specs, parent, said):
    specs.write("extends: spec.yaml\n", "other.yaml")
    (specs.folder / "loop.yaml").symlink_to("loop.yaml")
    (fault,) = specs.faults(specs.write(f"extends: {parent}\n"))
    assert (fault.rule, fault.line, said in fault.message) == ("extends-resolves", 1, True)


@pytest.mark.parametrize("site", ["target: {nodes: 2}", "nodes: 2"])
def test_a_site_file_is_laid_over_the_target(specs, site):
    contract = load(specs.edited(), target=specs.write(site, "site.yaml"))
    assert (contract.spec.target.device, contract.spec.target.nodes) == ("H100", 2)
