"""Writes docs/flags.md from the commands' own definitions: python -m tests.flag_reference"""

from bert_recipe.cli.main import COMMANDS, load_command
from tests.processes import REPO

PAGE = REPO / "docs/flags.md"
INTRODUCTION = """# Flags

`bert-recipe COMMAND --help` shows the same. `--flagfile=FILE` reads flags from a file, one a line,
and a later flag overrides an earlier one. A switch is written `--name`, `--noname` or `--name=true`.
"""


def render():
    lines, first_seen = [INTRODUCTION], {}
    for name, summary in COMMANDS.items():
        _, flags = load_command(name)
        rows, repeated = [], {}
        for title, group in flags.groups.items():
            described = tuple(map(flags.describe, group))
            owner = first_seen.setdefault((title, described), name)
            if owner == name:
                rows.append(f"| **{title}** | |")
                rows += [
                    f"| `{spelling}` | {text.replace('|', chr(92) + '|')} |" for spelling, text in described
                ]
            else:
                repeated.setdefault(owner, []).append(f'"{title}"')
        lines += [f"## `{name}`\n", f"{summary}\n"]
        lines += [
            f"It also takes {', '.join(titles)} of [`{owner}`](#{owner}).\n"
            for owner, titles in repeated.items()
        ]
        lines += ["| Flag | |", "|---|---|", *rows, ""] if rows else []
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
