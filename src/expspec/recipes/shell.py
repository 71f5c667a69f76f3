"""Splitting a shell script into commands and expanding its variables, without running any of it."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

UNKNOWN = "\0"
"""Stands before an expansion that only running the script would give."""

_EXPANSION = (
    r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|\$\{(?:[^{}]|\{[^{}]*+\})*+\}|\$(?:[A-Za-z_]\w*+|[\d@*#?!$])"
    r"|`[^`]*+`"
)
_PIECE = re.compile(
    rf"""\$?'[^']*+'|"(?:{_EXPANSION}|\\.|[^"\\])*+"|{_EXPANSION}|\\.|[^\s;&|<>()'"\\$`]++|\$""", re.DOTALL
)
_TOKEN = re.compile(
    rf"(?P<skip>[^\S\n]++|\\\n|#[^\n]*+|\d*+[<>]&[\d-]|&?\d*+[<>]++[^\S\n]*+(?:{_PIECE.pattern})*+)"
    rf"|(?P<end>[\n;&|])|(?P<bracket>[()])|(?P<word>(?:{_PIECE.pattern})++)|.",
    re.DOTALL,
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"]?(\w+)['"]?[^\n]*\n(.*?\n)?[ \t]*\1$""", re.DOTALL | re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENS, _CLOSES = ("if", "for", "while", "until", "case", "{"), ("fi", "done", "esac", "}")
_PREFIXES = (
    "then",
    "else",
    "elif",
    "do",
    "export",
    "local",
    "declare",
    "readonly",
    "env",
    "nohup",
    "exec",
    "time",
    "!",
)
_HERE = {"PWD": ".", "$(pwd)": ".", "`pwd`": ".", "HOME": "~"}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_LONGEST_VALUE = 1 << 16


class Word(NamedTuple):
    text: str
    line: int
    """Counted from 0."""


class Statement(NamedTuple):
    """A command's words, and the variables that are set when it runs."""

    words: list[Word]
    variables: dict[str, str]


def statements(script: str) -> Iterator[Statement]:
    """Each command of a script. A variable that is set in a branch or a loop is unknown once that has ended."""
    shell = _Shell()
    for words, is_conditional in _split(_HERE_DOCUMENT.sub(lambda found: "\n" * found[0].count("\n"), script)):
        if statement := shell.run(words, is_conditional):
            yield statement


def _split(script: str) -> Iterator[tuple[list[Word], bool]]:
    """The unexpanded words of each command, and whether `&&` or `||` comes before it."""
    words: list[Word] = []
    line, in_array, ends = 0, False, ""
    for token in _TOKEN.finditer(script + "\n"):
        if token["word"]:
            words.append(Word(token[0], line))
        elif token["bracket"] and (in_array or (token[0] == "(" and words and words[-1].text.endswith("="))):
            in_array = token[0] == "("
            words.append(Word(token[0], line))
        elif (token["end"] or token["bracket"]) and not in_array:
            if words:
                yield words, "||" in ends or "&&" in ends
                words, ends = [], ""
            ends += token[0]
        line += token[0].count("\n")


@dataclass
class _Shell:
    values: dict[str, list[str]] = field(default_factory=dict)
    blocks: list[set[str]] = field(default_factory=list)
    """The names that each open branch, loop or function has set."""

    def run(self, words: list[Word], is_conditional: bool) -> Statement | None:
        while words and words[0].text in (*_OPENS, *_CLOSES, *_PREFIXES):
            keyword, words = words[0].text, words[1:]
            if keyword in (*_CLOSES, "else", "elif") and self.blocks:
                self.values |= {name: [f"{UNKNOWN}${name}"] for name in self.blocks.pop()}
            if keyword in (*_OPENS, "else", "elif"):
                self.blocks.append(set())
            if keyword == "for" and words:
                self.values[words[0].text] = [f"{UNKNOWN}${words[0].text}"]
                return None
        assigned: dict[str, list[str]] = {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0].text)):
            (name, appends, value), words = assignment.groups(), words[1:]
            before = self.values.get(name, []) if appends else []
            if words and words[0].text == "(":
                end = next((index for index, word in enumerate(words) if word.text == ")"), len(words))
                items = [text for word in words[1:end] for text in self.expand(word.text)]
                assigned[name], words = (before + items)[:_LONGEST_VALUE], words[end + 1 :]
            else:
                assigned[name] = ["".join(before + self.expand(value, split=False))]
        if words:
            expanded = [Word(text, word.line) for word in words for text in self.expand(word.text)]
            variables = {name: " ".join(value) for name, value in (self.values | assigned).items()}
            return Statement(expanded, variables) if expanded else None
        self.values |= {name: [f"{UNKNOWN}${name}"] if is_conditional else value for name, value in assigned.items()}
        for block in self.blocks:
            block.update(assigned)
        return None

    def expand(self, word: str, *, split: bool = True) -> list[str]:
        """The words that one word becomes."""
        if array := re.fullmatch(r'"?\$\{(\w+)\[@\]\}"?', word):
            return self.values.get(array[1], [f"{UNKNOWN}${array[1]}"])
        if word.strip('"') in ("$@", "$*", "${@}"):
            return []
        if split and re.fullmatch(_EXPANSION, word):
            value = self._value(word)
            return [value] if UNKNOWN in value else value.split()
        text = "".join(map(self._piece, _PIECE.findall(word)))
        return [text if len(text) <= _LONGEST_VALUE else UNKNOWN + word[:40]]

    def _piece(self, piece: str) -> str:
        if piece.startswith("$'"):
            return piece[2:-1].replace("\\n", "\n").replace("\\t", "\t")
        if piece.startswith("'"):
            return piece[1:-1]
        if piece.startswith('"'):
            return self._quoted(piece[1:-1])
        if piece.startswith("\\"):
            return piece[1:].strip("\n")
        return self._value(piece) if re.fullmatch(_EXPANSION, piece) else piece

    def _quoted(self, text: str) -> str:
        def replace(found: re.Match[str]) -> str:
            return found[0][1:].strip("\n") if found[0].startswith("\\") else self._value(found[0])

        return re.sub(rf'\\["\\$`\n]|{_EXPANSION}', replace, text)

    def _value(self, expansion: str) -> str:
        if formula := re.fullmatch(r"\$\(\((.*)\)\)|(?:\$\(|`)expr (.*)[)`]", expansion, re.DOTALL):
            return self._arithmetic((formula[1] or formula[2] or "").replace("\\*", "*")) or UNKNOWN + expansion[:40]
        named = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:(:?[-=])(.*))?\}", expansion, re.DOTALL)
        if named is None:
            return _HERE.get(expansion, UNKNOWN + expansion[:40])
        name = named[1] or named[2]
        value = "".join(self.values[name][:1]) if name in self.values else _HERE.get(name)
        if named[3] and not value:
            return self._quoted(named[4].strip("\"'"))
        return f"{UNKNOWN}${name}" if value is None else value

    def _arithmetic(self, formula: str) -> str | None:
        def evaluate(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                return int(_ARITHMETIC[type(node.op)](evaluate(node.left), evaluate(node.right)))
            return int(self._value(f"${node.id}") if isinstance(node, ast.Name) else ast.literal_eval(node))

        try:
            return str(evaluate(ast.parse(self._quoted(formula).strip(), mode="eval").body))
        except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError):
            return None
