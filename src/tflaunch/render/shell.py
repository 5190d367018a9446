"""Users' text as words of a Bash script."""

from __future__ import annotations

import re
import shlex

# As in checkpoint.dir: ${NAME} or ${NAME:-default}, unless another $ comes first.
VARIABLE = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)(?::-([^${}]*))?\}", re.ASCII)


def quoted(text: str) -> str:
    """On one line, as sbatch reads some lines as options wherever they stand, and refuses a carriage return."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (f"\\x{byte:02x}" if byte in b"\\'" or not 32 <= byte < 127 else chr(byte) for byte in text.encode())
    return f"$'{''.join(escaped)}'"


def path_word(path: str, *, variables: bool = False) -> str:
    """A path in which the shell expands a leading ~ and, if asked, the variables. An unset one ends the script."""
    home = re.match(r"~[\w.-]*(/|$)", path, re.ASCII)
    word, rest = (home[0], path[home.end() :]) if home else ("", path)
    while variables and (found := VARIABLE.search(rest)):
        word += _literal(rest[: found.start()], variables)
        word += _variable(*found.groups())
        rest = rest[found.end() :]
    return word + _literal(rest, variables)


def _variable(name: str, default: str | None) -> str:
    # Between double quotes, Bash would keep the default's own quotes.
    otherwise = "?" if default is None else f"-$(printf %s {quoted(default)})"
    return f'"${{{name}:{otherwise}}}"'


def _literal(text: str, variables: bool) -> str:
    return text and quoted(text.replace("$${", "${") if variables else text)
