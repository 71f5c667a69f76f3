"""The logs that TRL's own trainers write must all give the same series."""

import pytest

from expspec.verify.audit import audit
from expspec.verify.steps.from_log import read_log

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ROWS = {
    "DPO": [{"prompt": f"w{n} w9", "chosen": " w1 w2", "rejected": " w3 w4"} for n in range(32)],
    "KTO": [{"prompt": f"w{n} w9", "completion": f" w{1 + n % 2} w5", "label": n % 2 == 0} for n in range(32)],
}


@pytest.mark.parametrize("method", ROWS)
def test_events_and_console_output_agree_with_the_trainer_state(project, tmp_path, capsys, method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows, out = datasets.Dataset.from_list(ROWS[method]), tmp_path / "out"
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    settings |= {"max_steps": 24, "learning_rate": 1e-3, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 12}
    config = getattr(trl, f"{method}Config")(str(out), report_to="tensorboard", **settings)
    trainer = getattr(trl, f"{method}Trainer")(
        str(project / "base"), args=config, train_dataset=rows, eval_dataset=rows
    )
    trainer.train()
    (tmp_path / "console.log").write_text("".join(capsys.readouterr()))
    from_events = audit(out, log_only=True)
    trainer.save_state()

    def values(log):
        steps = [value for s in log.steps for value in (s.step, s.loss, s.grad_norm, s.learning_rate, s.margin)]
        return steps + [value for point in log.held_out for value in point]

    expected = values(read_log(out / "trainer_state.json"))
    assert len(expected) == 24 * 5 + 2 * 2
    assert values(read_log(from_events.details["evidence"]["log"])) == pytest.approx(expected, rel=1e-6)
    assert values(read_log(tmp_path / "console.log")) == pytest.approx(expected, rel=1e-3)
    for report in (from_events, audit(out, log_only=True), audit(tmp_path / "console.log", log_only=True)):
        assert [finding.message for finding in report.findings if finding.status != "pass"] == []
