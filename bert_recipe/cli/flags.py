"""One command's absl flags, in named groups, parsed with errors that say what to change."""

import logging
import os
import shutil
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags as absl_flags

from bert_recipe import files
from bert_recipe.errors import UserError, suggestion

logger = logging.getLogger(__name__)


class _FunctionParser(absl_flags.ArgumentParser[Any]):
    def __init__(self, convert: Callable[[str], Any]) -> None:
        self._convert = convert

    def parse(self, argument: Any) -> Any:
        return self._convert(argument) if isinstance(argument, str) else argument


class Flags:
    """Defines flags, parses a command line, and then offers the values as attributes."""

    def __init__(self) -> None:
        self._values = absl_flags.FlagValues()
        self._values.set_gnu_getopt()
        self._required: list[str] = []
        self._ignored: list[str] = []
        self._aliases: dict[str, str] = {}
        self._takes_arguments = False
        self.groups: dict[str, list[absl_flags.Flag[Any]]] = {}
        self.arguments: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._values, name)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def group(self, title: str) -> None:
        """Starts, or goes back to, the section of the help that later flags belong to."""
        self._group = self.groups.setdefault(title, [])

    def string(self, name: str, default: str | None, help: str) -> None:
        self._add(absl_flags.DEFINE_string, name, default, help)

    def boolean(self, name: str, default: bool | None, help: str) -> None:
        self._add(absl_flags.DEFINE_boolean, name, default, help)

    def integer(self, name: str, default: int | None, help: str, *, minimum: int | None = None) -> None:
        self._add(absl_flags.DEFINE_integer, name, default, help, lower_bound=minimum)

    def real(
        self,
        name: str,
        default: float | None,
        help: str,
        *,
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        def convert(text: str) -> float:
            value = float(text)
            if value - value != 0:
                raise ValueError("expected a finite number")
            if minimum is not None and value < minimum:
                raise ValueError(f"must be at least {minimum:g}")
            if maximum is not None and value > maximum:
                raise ValueError(f"must be at most {maximum:g}")
            return value

        self.custom(name, default, help, convert)

    def choice(self, name: str, default: str | None, choices: Sequence[str], help: str) -> None:
        """One of the lower-case `choices`, which the user may write in any letter case."""

        def convert(text: str) -> str:
            if text.lower() not in choices:
                raise ValueError(f"the choices are {', '.join(choices)}")
            return text.lower()

        self.custom(name, default, f"{help} One of: {', '.join(choices)}.", convert)

    def comma_list(self, name: str, default: str | None, help: str) -> None:
        """A tuple of strings, written with commas between them."""
        self.custom(name, default, help, _split)

    def path(self, name: str, help: str, *, required: bool = False) -> None:
        """A shell leaves the ~ of --name=~/folder alone, and a flagfile has no shell."""
        self.custom(name, None, help, os.path.expanduser, required=required)

    def paths(self, name: str, help: str, *, required: bool = False) -> None:
        """A `comma_list` of `path`s. One that exists may have commas of its own."""

        def convert(text: str) -> tuple[str, ...]:
            whole = os.path.expanduser(text)
            return (whole,) if os.path.exists(whole) else tuple(map(os.path.expanduser, _split(text)))

        self.custom(name, None, help, convert, required=required)

    def text_encoding(self) -> None:
        self.custom("encoding", "utf-8", "For files that are not Unicode, such as cp1252.", _check_encoding)

    def custom(
        self, name: str, default: Any, help: str, convert: Callable[[str], Any], *, required: bool = False
    ) -> None:
        """A flag whose text goes through `convert`, which raises ValueError for a bad value."""
        flag = absl_flags.Flag(_FunctionParser(convert), absl_flags.ArgumentSerializer(), name, default, help)
        self._values[name] = flag
        self._group.append(flag)
        if required:
            self._required.append(name)

    def alias(self, name: str, original: str) -> None:
        absl_flags.DEFINE_alias(name, original, flag_values=self._values)
        self._aliases[original] = name

    def ignored(self, *, booleans: Sequence[str] = (), others: Sequence[str] = ()) -> None:
        """Flags of other recipes that mean nothing here. They are accepted with a warning."""
        for name in booleans:
            absl_flags.DEFINE_boolean(name, None, "Ignored.", flag_values=self._values)
        for name in others:
            absl_flags.DEFINE_string(name, None, "Ignored.", flag_values=self._values)
        self._ignored += [*booleans, *others]

    def allow_arguments(self) -> None:
        """Lets the command take words that are not flags. They end up in `arguments`."""
        self._takes_arguments = True

    def given(self, name: str) -> bool:
        """Whether the user set the flag, on the command line or in a flagfile."""
        return bool(self._values[name].present)

    def set_default(self, name: str, value: Any) -> None:
        """Changes a flag's value, unless the user has set it."""
        self._values.set_default(name, value)

    def parse(self, argv: Sequence[str]) -> None:
        try:
            self.arguments = self._values(["", *_expand_flagfiles(argv)])[1:]
        except absl_flags.UnrecognizedFlagError as error:
            nearest = suggestion(error.flagname, self._values, "--")
            raise UserError(f"Unknown flag --{error.flagname}.{nearest or ' See --help.'}") from None
        except absl_flags.Error as error:
            raise UserError(str(error).removeprefix("flag ")) from None
        if self.arguments and not self._takes_arguments:
            raise UserError(f"Unexpected argument {self.arguments[0]!r}. Write flags as --name=value.")
        if missing := [f"--{name}" for name in self._required if not self._values[name].value]:
            raise UserError(f"Missing {' and '.join(missing)}. See --help.")
        for name in filter(self.given, self._ignored):
            logger.warning("--%s has no meaning here and is ignored.", name)

    def describe(self, flag: absl_flags.Flag[Any]) -> tuple[str, str]:
        """How a flag is written, with its default, and what it does."""
        default = flag.default_unparsed
        if flag.boolean:
            spelling = f"--[no]{flag.name}"
            note = "" if default is None else f" Default: {'on' if default else 'off'}."
        else:
            spelling = f"--{flag.name}" + ("" if default is None else f"={default}")
            note = " Required." if flag.name in self._required else ""
        if flag.name in self._aliases:
            note += f" Also written --{self._aliases[flag.name]}."
        return spelling, flag.help + note

    def help(self) -> str:
        width = min(shutil.get_terminal_size().columns, 110)
        lines = []
        for title, group in self.groups.items():
            lines += ["", f"{title}:"]
            for spelling, text in map(self.describe, group):
                lines += [f"  {spelling}", textwrap.indent(textwrap.fill(text, width - 6), " " * 6)]
        return "\n".join(lines)

    def _add(self, define: Callable[..., Any], name: str, default: Any, help: str, **options: Any) -> None:
        define(name, default, help, flag_values=self._values, **options)
        self._group.append(self._values[name])


def _split(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("expected an encoding, such as cp1252, gb18030 or shift_jis") from None
    return name


def _expand_flagfiles(argv: Sequence[str], parents: tuple[str, ...] = ()) -> list[str]:
    """Inlines `--flagfile`s. absl's own reader trips over a byte-order mark and over UTF-16."""
    expanded = []
    words = iter(argv)
    for word in words:
        name, equals, path = word.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(word)
            continue
        path = os.path.expanduser(path if equals else next(words, ""))
        if not path:
            raise UserError("--flagfile needs a path.")
        if parents and not os.path.exists(path):
            path = os.path.join(os.path.dirname(parents[-1]), path)
        if os.path.realpath(path) in parents:
            raise UserError(f"The flagfile {path} includes itself.")
        lines = [line.strip() for line in files.read_text(path).split("\n")]
        settings = [line for line in lines if line and not line.startswith(("#", "//"))]
        expanded += _expand_flagfiles(settings, (*parents, os.path.realpath(path)))
    return expanded
