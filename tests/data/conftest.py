import json

import pytest

from expspec import api
from expspec.plan.bundled_files import Carried
from expspec.runtime.job_inputs import resolve_for_job


@pytest.fixture
def shape(project):
    """Writes rows and pins them. Returns the job's inputs, with `read` for the rows of a field."""

    def shaped(rows, source=None, changes=None, method="sft"):
        project.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        spec = project.spec(method, {"data.train": {"path": "rows.jsonl", **(source or {})}, **(changes or {})})
        inputs = resolve_for_job(api.load(spec), project.folder, Carried())
        inputs.read = lambda field="data.train": [row for _, _, row in inputs.data[field].read()]
        inputs.failures = [finding for finding in inputs.findings if finding.status == "fail"]
        return inputs

    return shaped
