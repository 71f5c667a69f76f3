"""`definitions_only` with lambdas, functions inside functions, the script's tokenizer, and scripts that train twice."""

import ast
import types

import pytest

from expspec.core.errors import RuleViolation
from expspec.runtime.dataset.row_functions import AppliedFunction
from expspec.sources.script_tokenizer import LOAD_TOKENIZER
from expspec.sources.scripts import definitions_for
from expspec.spec.data import MapFunction
from support.cli import expspec

TRAIN = "SFTTrainer(boom, processing_class=tok).train()"


def loaded(source, *symbols):
    """The script's globals. It fails on the name `boom`, which stands for what must not be run."""
    module = {LOAD_TOKENIZER: lambda: types.SimpleNamespace(eos="pinned", add_tokens=lambda tokens: None)}
    exec(compile(definitions_for(ast.parse(source), symbols, "s.py"), "s.py", "exec"), module)
    return module


@pytest.mark.parametrize(
    ("source", "symbol", "value"),
    [
        ("N = 2\nrows = boom().map(lambda: N)", "lambda_2", 2),
        ("def load(split):\n n = 3\n return boom(split).map(\n  lambda: n)\nrows = load('a')", "lambda_4", 3),
        ("rows = boom(lambda: (lambda: 5)())", "lambda_1", 5),
        (f"n = 1\ndef main():\n n = 2\n def f(): return n\n {TRAIN}\n n = 3\nmain()", "f", 2),
        (f"def main():\n def f(): return N\n {TRAIN}\nN = 4\nif __name__ == '__main__': main()", "f", 4),
        ("def main():\n n = 0\n def f():\n  nonlocal n\n  n += 1\n  return n", "f", 1),
        ("def f(): return 1\ndef main():\n def f(): return 2", "f", 1),
        (f"n = 1\n{TRAIN}\nn = 2\ndef f(): return n\n{TRAIN}\nn = 3", "f", 2),
        (f"n = 1\ndef f(): return n\n{TRAIN}\nn = 2\n{TRAIN}", "f", 1),
        (f"model, tok = boom()\nEOS = tok.eos\ntok.encode(boom)\ndef f(): return EOS\n{TRAIN}", "f", "pinned"),
        (f"tok = boom()\ntok.pad = tok.eos\ndef f(): return tok.pad\n{TRAIN}", "f", "pinned"),
        (f"tok = boom()\ndef f(): return tok.eos\ndef main():\n {TRAIN}\nmain()", "f", "pinned"),
        ("def make(tokenizer, unused):\n def f(): return tokenizer.eos\n return f", "f", "pinned"),
        (
            "def main(a):\n t = AutoTokenizer.from_pretrained(a.m)\n def f(): return t.eos\n SFTTrainer(a.m)",
            "f",
            "pinned",
        ),
        (f"tokenizer = 'judge'\ndef f(): return tokenizer\n{TRAIN}", "f", "judge"),
        (f"tok = 'judge'\ndef f(): return tok\ndef main():\n tok = boom()\n {TRAIN}\nmain()", "f", "judge"),
    ],
)
def test_the_function_sees_what_it_would_in_the_script(source, symbol, value):
    assert loaded(source, symbol)[symbol]() == value


def test_functions_inside_one_function_share_its_variables():
    module = loaded("def main():\n seen = []\n def f(): seen.append(1)\n def g(): return seen", "f", "g")
    module["f"]()
    assert module["g"]() == [1]


@pytest.mark.parametrize(
    ("source", "symbol", "said"),
    [
        ("def main(options):\n n = options.n\n def f(): return n", "f", "`options`, which is a parameter of `main`"),
        ("def main():\n o = parser.parse_args()\n def f(): return o", "f", "reads the script's command line"),
        ("def a():\n def f(): ...\ndef b():\n def f(): ...", "f", "any of 2 functions; see line 2 and 4"),
        ("rows.filter(lambda x: 1).map(lambda x: 2)", "lambda_1", "any of 2 functions"),
        ("\nrows.map(lambda x: 2)", "lambda_1", "No lambda starts on line 1"),
        ("for key in 'ab': rows = rows.map(lambda x: x[key])", "lambda_1", "uses `key`"),
    ],
)
def test_what_cannot_be_taken_is_refused(source, symbol, said):
    with pytest.raises(RuleViolation, match=said):
        loaded(source, symbol)


def test_a_nested_rewards_columns_are_checked(project):
    project.write("script.py", "def main():\n    def right(completions, answer, **kwargs): ...\n")
    reward = {"function": "script.py:right", "definitions_only": True}
    assert project.validate("grpo", {"grpo.rewards": [reward]}).rules("fail") == {"reward-callable"}


def test_a_script_may_name_a_file_that_the_spec_pins_as_its_chat_template(project):
    project.write("chat.jinja", (project / "base/chat_template.jinja").read_text())
    project.write("script.py", "def odd(**kwargs): ...\ndef main(): return Path(__file__).parent / 'chat.jinja'\n")
    changes = {"grpo.rewards": [{"function": "script.py:odd"}]}
    assert "code-reads-pinned-files" in project.validate("grpo", changes).rules("warn")
    spec = project.spec("grpo", changes | {"chat_template": {"path": "chat.jinja"}}, name="pinned.yaml")
    assert expspec("validate", spec, "--json").findings("warn") == []


def test_a_map_may_return_a_conversation(tmp_path):
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    stage = AppliedFunction("data.train.map.0", MapFunction(function="s.py:f"), lambda row: chat, ())
    assert [row for *_, row in stage(iter([(tmp_path, 1, {"id": 7})]))] == [{"id": 7, "messages": chat}]
