"""A command line, derived from a record of options. Click splits the words, and the record checks the values."""

import inspect
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from sweepfit.cli.help import GroupedCommand
from sweepfit.cli.output import Format
from sweepfit.common.options import Argument, Option, Options

log = logging.getLogger(__name__)

# Prints the answer, and returns the exit status where that is not 0.
Handler = Callable[[Any, Format], int | None]


def click_command(name: str, handler: Handler) -> click.Command:
    """The annotation of the handler's `options` gives the flags, and its docstring the help."""
    options: type[Options] = handler.__annotations__["options"]
    marks = options.marks()
    parameters = [_parameter(options, field, mark) for field, mark in marks.items()]
    formats = click.Choice([format.value for format in Format])
    parameters.append(click.Option(["--format"], type=formats, default="table", help="How to print the answer."))

    def run(format: str, **typed: Any) -> None:
        given = {p.name: _value(p, marks[p.name], typed[p.name]) for p in parameters if p.name and p.name in marks}
        click.get_current_context().exit(handler(options.of(**given), Format(format)) or 0)

    arguments = [f"{field.upper()}: {mark.help}" for field, mark in marks.items() if isinstance(mark, Argument)]
    text = "\n\n".join([inspect.cleandoc(handler.__doc__ or ""), *arguments])
    first_sentence = re.split(r"(?<=[.?])\s", text)[0]  # click's own summary is cut at the line's end
    return GroupedCommand(name, options, params=parameters, callback=run, help=text, short_help=first_sentence)


def _parameter(options: type[Options], name: str, mark: Option | Argument) -> click.Parameter:
    field, types = options.model_fields[name], options.types(name)
    if isinstance(mark, Argument):
        return click.Argument([name], nargs=-1 if mark.many else 1, required=field.is_required())
    names = [mark.flag or f"--{name.replace('_', '-')}", name]
    if bool in types:
        return click.Option(names, is_flag=True, default=None, help=mark.help)
    default = ""
    if not field.is_required() and field.default not in (None, ()):
        default = f" [{field.default:g}]" if isinstance(field.default, float) else f" [{field.default}]"
    metavar = mark.metavar or _metavar(types)
    return click.Option(names, multiple=True, required=field.is_required(), metavar=metavar, help=mark.help + default)


def _value(parameter: click.Parameter, mark: Option | Argument, typed: Any) -> Any:
    if not isinstance(typed, tuple):
        return typed
    if not typed or isinstance(mark, Argument) or mark.repeats:
        return list(typed) or None
    if len(set(typed)) > 1:  # scripts rely on a later flag overriding an earlier one
        earlier = ", ".join(value for value in typed if value != typed[-1])
        # A URL may hold a secret.
        ignored = "the others are" if parameter.name in ("url", "prometheus") else f"{earlier} is"
        log.warning(f"{parameter.opts[0]} is given more than once. The last counts, and {ignored} ignored.")
    return typed[-1]


def _metavar(types: set[object]) -> str:
    word = "NAME" if types & {str, Literal} else "PATH" if Path in types else "N"
    return f"{word},..." if tuple in types else word
