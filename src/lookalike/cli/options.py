"""Command-line options, made from the settings so that each is defined once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel, ByteSize
from typer.core import TyperCommand, TyperGroup, TyperOption

from lookalike.settings import DEFAULT_FILE, Settings, load_settings

Command = Callable[..., None]

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A store, or a downloaded copy.")]
Version = Annotated[str | None, typer.Option("--version", help="This version, in place of the live one.")]
Model = Annotated[
    str | None, typer.Option("--model", help=f"{Settings.model_fields['model'].description} Default: the live model.")
]
Fit = Annotated[Literal["crop", "pad"] | None, typer.Option("--fit", help=Settings.model_fields["fit"].description)]


@dataclass(frozen=True)
class Argument:
    """A setting that the command takes by position."""

    name: str


class PlainFlags(TyperCommand):
    """Typer's help shows `<bool>` beside a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""
        return parameters


class PlainFlagsGroup(TyperGroup, PlainFlags):
    """The same for the options before a command."""


def with_settings(*wanted: Argument | str | type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command `--config`, `--json` and an option for each setting or slice named.

    The command's first parameter receives the merged `Settings`. An option that it declares itself takes precedence.
    """

    def decorate(command: Command) -> Command:
        own = dict(list(inspect.signature(command).parameters.items())[1:])
        made = {parameter.name: parameter for parameter in _parameters([*wanted, "json_output"])}
        made = {name: parameter for name, parameter in made.items() if name not in own}
        config = Annotated[Path | None, typer.Option(help=f"The settings file. Default: ./{DEFAULT_FILE}, if present.")]
        positional = [made[each.name] for each in wanted if isinstance(each, Argument)]
        options = [parameter for parameter in made.values() if parameter not in positional]
        parameters = [*positional, *own.values(), *options, _parameter("config", config)]

        @functools.wraps(command)
        def run(config: Path | None, **values: Any) -> None:
            given = {name: values.pop(name) for name in made}
            given = {name: ",".join(value) if isinstance(value, list) else value for name, value in given.items()}
            command(
                load_settings(config, **{name: value for name, value in given.items() if value is not None}), **values
            )

        keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
        run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameters(wanted: list[Argument | str | type[BaseModel]]) -> Iterator[inspect.Parameter]:
    for each in wanted:
        if isinstance(each, Argument):
            help_text = Settings.model_fields[each.name].description
            yield _parameter(
                each.name, Annotated[str | None, typer.Argument(metavar=each.name.upper(), help=help_text)]
            )
        elif isinstance(each, str):
            yield _option(each, None)
        else:
            yield from (_option(name, each.__name__.removesuffix("Settings")) for name in each.model_fields)


def _option(name: str, panel: str | None) -> inspect.Parameter:
    """Values stay text here. The settings model parses them, as it does those from the file and the environment."""
    field = Settings.model_fields[name]
    flag = "--" + (field.alias or name).replace("_", "-")
    kind: Any = list[str] if get_origin(field.annotation) is list else str
    if field.annotation is bool:
        kind, flag = bool, f"{flag}/--no-{flag[2:]}"
    default = f" Default: {shown}." if (shown := shown_default(name)) else ""
    metavar = None if kind is bool else _metavar(field.annotation)
    option = typer.Option(flag, help=f"{field.description}{default}", metavar=metavar, rich_help_panel=panel)
    return _parameter(name, Annotated[kind | None, option])


def shown_default(name: str) -> str:
    default = Settings.model_fields[name].default
    if isinstance(default, ByteSize):
        return f"{default / 10**9:g}GB"
    return (
        "" if default in (None, []) or default is False else str(default).lower() if default is True else str(default)
    )


def _metavar(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation)) if len(get_args(annotation)) < 8 else "NAME"
    if get_args(annotation):
        return _metavar(get_args(annotation)[0])
    return {int: "N", float: "NUMBER", ByteSize: "SIZE", bool: "true|false"}.get(annotation, "TEXT")


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
