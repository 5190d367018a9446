"""Keeping what looks secret out of a record, which gets uploaded and passed around."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tflaunch.spec.deploy_kinds import Secret

HIDDEN = "[hidden]"
# Whole words or their ends, so that PGPASSWORD is secret and --tokenizer and --max-tokens are not.
SECRET_NAME = re.compile(
    r"(token|secrets?|passw(or)?d|passphrase|credentials?|authorization|cookie|webhook|(api|access|private)key"
    r"|(?<![a-z])(key|auth|pass|pat|dsn|sig|signature)|[_-]pwd)(?![a-z])",
    re.IGNORECASE,
)
SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s]+(?=@)"
    r"|(?<=Bearer )\S+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----.*"
    r"|\b(gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-|AIza)[\w-]{20,}"
    r"|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]{10,}\.[\w.-]{10,}",
    re.DOTALL,
)
ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(?:=|"\s*:\s*)(?=("[^"]*"|'[^']*'|[^\s&;]+))""")
OPTION = re.compile(r"""(?<!\S)(--?[\w.-]+)\s+(?=("[^"]*"|'[^']*'|[^\s-]\S*))""")
# A shorter value, such as `1` or `true`, would be hidden wherever it happens to stand.
SHORTEST_SECRET = 6
MAX_CHARACTERS = 4096


class Redactor:
    def __init__(self, environ: Mapping[str, str], declared: Iterable[Secret] = ()) -> None:
        names = {secret.env for secret in declared}
        secrets = {value for name, value in environ.items() if name in names or SECRET_NAME.search(name)}
        self._known = sorted((value for value in secrets if len(value) >= SHORTEST_SECRET), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        if len(text) > MAX_CHARACTERS:
            text = f"{text[:MAX_CHARACTERS]}..."
        text = _without_named_values(OPTION, _without_named_values(ASSIGNMENT, text))
        # Arguments and variables need not be UTF-8, and JSON must be.
        return SECRET_VALUE.sub(HIDDEN, text).encode(errors="backslashreplace").decode()

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            self.text(name): HIDDEN if SECRET_NAME.search(name) else self.text(value)
            for name, value in variables.items()
        }

    def command(self, arguments: Sequence[str]) -> list[str]:
        return [self._argument(argument, before) for before, argument in zip(["", *arguments], arguments, strict=False)]

    def _argument(self, argument: str, before: str) -> str:
        if re.fullmatch(r"--?[\w.-]+", before) and SECRET_NAME.search(before) and not argument.startswith("--"):
            return HIDDEN
        name, equals, _ = argument.partition("=")
        if equals and re.fullmatch(r"--?[\w.-]+", name) and SECRET_NAME.search(name):
            return f"{name}={HIDDEN}"
        return self.text(argument)

    def document(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.variables(part) if key == "env" else self.document(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self.document(part) for part in value]
        return self.text(value) if isinstance(value, str) else value


def _without_named_values(pattern: re.Pattern[str], text: str) -> str:
    kept, end = [], 0
    for found in pattern.finditer(text):
        if found.start() >= end and SECRET_NAME.search(found[1]):
            kept.append(text[end : found.start(2)])
            end = found.end(2)
    return HIDDEN.join([*kept, text[end:]])
