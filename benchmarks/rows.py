"""`expspec validate` on up to a million data rows, and on specs that lie past each limit.

    python benchmarks/rows.py [--rows 1000000]

Exits with 1 if ten times the rows cost over twelve times the CPU time, or a refusal takes 2 s or 200 MB.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from audit import cost_of
from startup import VALIDATE, make_spec

_TO_PARQUET = (
    "import sys, pyarrow.json as j, pyarrow.parquet as p; p.write_table(j.read_json(sys.argv[1]), sys.argv[2])"
)
_PARSE_ONLY = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def write_rows(path, rows):
    if path.suffix == ".parquet":
        subprocess.run([sys.executable, "-c", _TO_PARQUET, path.with_suffix(".jsonl"), path], check=True)
        return
    with path.open("w") as file:
        file.write("prompt,answer\n" if path.suffix == ".csv" else "")
        for index in range(rows):
            question = f"What is {index} plus {index % 97}? Answer with the number alone."
            row = {"prompt": [{"role": "user", "content": question}], "answer": index + index % 97}
            file.write(f"{question},{row['answer']}\n" if path.suffix == ".csv" else json.dumps(row) + "\n")


def cost_of_rows(spec, suffix, rows):
    data, child = spec.with_name(f"{rows}{suffix}"), spec.with_name("child.yaml")
    write_rows(data, rows)
    child.write_text(f"extends: {spec.name}\ndata: {{train: {{path: {data.name}}}}}\n")
    subprocess.run([sys.executable, "-m", "expspec", "pin", child], check=True, capture_output=True)
    cost = cost_of([*VALIDATE, child])
    assert cost.output.startswith("PASS") and f"rows: {rows}" in child.read_text(), cost.output
    print(f"{suffix[1:]:8}{rows:>10,} rows  {cost}")
    return cost


def doubling(levels, first):
    return f"x-0: &a0 {first}\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


def hostile_specs(spec):
    """Each one's name and text, to follow a valid spec."""
    for index in range(20):
        spec.with_name(f"long{index}.yaml").write_text(f"extends: long{index + 1}.yaml\n")
        spec.with_name(f"wide{index}.yaml").write_text(f"extends: wide{index + 1}.yaml\nx-a: [{'a, ' * 20_000}]\n")
    yield "5 MB file", "#" * 5_000_000
    yield "500,000 levels", "x-a: " + "[" * 500_000
    yield "500,000 values", "x-a: [" + "a," * 500_000 + "]"
    yield "2^60 aliases", doubling(60, "a")
    yield "aliases of long text", doubling(12, "a" * 900_000)
    yield "nested merge keys", "x-a: " + "{<<: " * 38 + "{" + "".join(f"k{n}: 1, " for n in range(20_000)) + "}" * 39
    yield "14,000 unknown keys", "".join(f"key_{index}: 1\n" for index in range(14_000))
    yield "long chain of extends", "extends: long0.yaml\n"
    yield "chain of large files", "extends: wide0.yaml\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows, missed = parser.parse_args().rows, False
    with tempfile.TemporaryDirectory() as folder:
        spec = make_spec(Path(folder))
        for suffix in (".jsonl", ".csv", ".parquet"):
            tenth, whole = cost_of_rows(spec, suffix, rows // 10), cost_of_rows(spec, suffix, rows)
            missed |= whole.cpu > 12 * tenth.cpu
        parsing = cost_of([sys.executable, "-c", _PARSE_ONLY, spec.with_name(f"{rows}.jsonl")])
        print(f"json.loads of each line  {parsing}\n")
        for name, text in hostile_specs(spec):
            spec.with_name("hostile.yaml").write_text(spec.read_text() + text)
            cost = cost_of([*VALIDATE, spec.with_name("hostile.yaml")])
            print(f"{name:24} {cost}  {re.search(r'error  (.*)', cost.output)[1]}")
            missed |= cost.cpu >= 2 or cost.megabytes >= 200
    return missed


if __name__ == "__main__":
    sys.exit(main())
