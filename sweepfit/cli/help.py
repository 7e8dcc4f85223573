"""A command's help, with its flags under headings that follow from its record of options."""

from typing import Any

import click

from sweepfit.common.options import Options

MAX_LINES = 60  # two screens
FEW_FLAGS = 16  # these need no headings
# In the order shown. A flag goes under the heading of the record that declares it, or of the last `Record.field` at or
# above it there. Those of any other record come first.
HEADINGS = {
    "Options": "",
    "Model and GPUs": "_Supply",
    "Demand": "_Amount",
    "Load": "Workload _Question.concurrency",
    "Requests": "Workload.endpoint _Amount.input_tokens",
    "Targets": "Workload.ttft_target_ms _Amount.ttft_target_ms",
    "Budget": "BudgetOptions",
    "Deployment": "_Question.tp _Supply.tp _Vllm BenchOptions.gpu",
    "Running": "MachineOptions BenchOptions BenchOptions.processes BenchFlags",
    "Prices": "PriceOptions",
    "llama.cpp": "_LlamaCpp",
    "Conversations": "ConversationOptions CacheOptions",
    "Timing": "Workload.start",
    "Traces": "TraceOptions",
    "Speculation": "SpeculationOptions",
    "Large models": "LayoutOptions NetworkOptions",
}
_HEADING_OF = {start: heading for heading, starts in HEADINGS.items() for start in starts.split()}


def _headings(options: type[Options]) -> dict[str, str]:
    found = {}
    for record in options.__mro__:
        heading = _HEADING_OF.get(record.__name__, "Options")
        for name in record.__annotations__ if issubclass(record, Options) else ():
            found[name] = heading = _HEADING_OF.get(f"{record.__name__}.{name}", heading)
    return found


class GroupedCommand(click.Command):
    """Where the help would pass two screens, the last groups give only their flags' names."""

    def __init__(self, name: str, options: type[Options], **more: Any) -> None:
        super().__init__(name, **more)
        self.headings = _headings(options) if len(self.params) > FEW_FLAGS else {}
        if self.headings:
            text = "Describe every flag."
            flag = click.Option(["--help-all"], is_flag=True, is_eager=True, callback=_help_all, help=text)
            self.params.append(flag)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {heading: [] for heading in HEADINGS}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[self.headings.get(parameter.name or "", "Options")].append(record)
        shown, start = [(heading, flags) for heading, flags in groups.items() if flags], len(formatter.buffer)
        for described in range(len(shown), 0, -1):
            del formatter.buffer[start:]
            for heading, flags in shown[:described]:
                with formatter.section(heading):
                    formatter.write_dl([(flag.ljust(26), text) for flag, text in flags])
            if rest := shown[described:]:
                with formatter.section("More, which --help-all describes"):
                    # A placeholder for the hyphens keeps a line from breaking inside a name.
                    names = [(name, " ".join(flag.split()[0] for flag, _ in flags)) for name, flags in rest]
                    formatter.write_dl([(name, text.replace("-", "\0")) for name, text in names])
                formatter.buffer[start:] = [text.replace("\0", "-") for text in formatter.buffer[start:]]
            if ctx.meta.get("help_all") or formatter.getvalue().count("\n") <= MAX_LINES:
                return


def _help_all(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()
