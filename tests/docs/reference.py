"""The tables of the reference pages, made from the spec's model and the commands. Run this to write them."""

import re

import click

from tests.support import ROOT
from tflaunch.cli import COMMANDS
from tflaunch.cli.main import tflaunch as cli
from tflaunch.spec.kinds import Kind
from tflaunch.spec.model import Spec
from tflaunch.spec.section import keys_of

GENERATED = re.compile(r"(?<=^<!-- table: )(.*?) -->\n(?:\|.*\n)*", re.MULTILINE)
REFERENCE = [ROOT / "docs/spec.md", ROOT / "docs/commands.md"]


def keys(section, prefix=""):
    defaults = section()
    for name, (kind, meaning) in keys_of(section).items():
        if isinstance(kind, Kind):
            yield prefix + name, kind, getattr(defaults, name), meaning
        else:
            yield from keys(kind, f"{prefix}{name}.")


def key_row(name, kind, default, meaning):
    written = "" if default in (None, (), {}) else kind.write(default)
    if isinstance(written, (list, tuple)):
        written = f"[{', '.join(written)}]"
    shown = str(written).lower() if isinstance(written, bool) else str(written).replace(".0s", "s")
    if re.fullmatch(r"[\w-]+(, [\w-]+)+", kind.allowed):
        meaning += f" One of {', '.join(f'`{word}`' for word in kind.allowed.split(', '))}."
    return [f"`{name}`", shown and f"`{shown}`", meaning]


def key_table(sections):
    return table(["Key", "Default", "Meaning"], [key_row(*key) for key in keys(Spec) if section_of(key[0]) in sections])


def section_of(key):
    return key.partition(".")[0]


def command_table():
    helps = {name: cli.get_command(None, name).get_short_help_str(200) for name in COMMANDS}
    return table(["Command", "What it does"], [[f"`{name}`", text] for name, text in helps.items()])


def option_table():
    users = {}
    for name in COMMANDS:
        for option in cli.get_command(None, name).params:
            if isinstance(option, click.Option):
                value = option.metavar or "/".join(getattr(option.type, "choices", ()))
                users.setdefault((f"`{', '.join(option.opts)} {value}".strip() + "`", option.help), []).append(name)
    return table(["Option", "Commands", "Meaning"], [[flag, ", ".join(of), text] for (flag, text), of in users.items()])


def table(headings, rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in (headings, *rows))
    return "".join([head, "|---" * len(headings), "|\n", *body])


def renewed(text):
    def generated(match):
        others = {"commands": command_table, "options": option_table}
        return f"{match[1]} -->\n" + (others[match[1]]() if match[1] in others else key_table(match[1].split()))

    return GENERATED.sub(generated, text)


if __name__ == "__main__":
    for page in REFERENCE:
        page.write_text(renewed(page.read_text()))
