from sweepfit.cli.output import Format, print_data, print_line, print_table
from sweepfit.cli.run import conclude, interrupted, print_paths, show_plan
from sweepfit.commands.tune import TuneOptions, TuneResult, tune

VERDICTS = {
    "better": "The setting below beats the defaults, beyond noise.",
    "no better": "No setting that was measured beats the defaults beyond noise. Keep them.",
    "unconfirmed": "Too little was measured soundly to tell a gain from noise.",
    "none meets": "No valid level met the targets. Loosen them, or use a smaller model or a faster GPU.",
}


def command(options: TuneOptions, format: Format) -> int:
    """Find the vLLM settings with the most throughput within latency targets.

    It measures the defaults, then the settings that a refitted predictor favours, and confirms the best in fresh
    starts. The same command again goes on where it stopped.
    """
    try:
        result = tune(options.model_copy(update={"progress": True}))
    except KeyboardInterrupt:
        return interrupted(options)
    if not isinstance(result, TuneResult):
        return show_plan(result, format)
    if not print_data(result.trials if format is Format.csv else result, format):
        _print_result(result)
    return conclude(result) or int(not result.command)


def _print_result(result: TuneResult) -> None:
    rows = [vars(trial).values() for trial in result.trials]
    print_table(["engine start", "to", "tok/s within targets", "users", ""], map(list, rows))
    print_line(f"\n{VERDICTS[result.verdict]}")
    if result.command and result.leader != result.command:
        print_line(f"The best in the search was: {result.leader}")
    if result.gain is not None:
        interval = f"95% interval {result.gain_lo:+.1%} to {result.gain_hi:+.1%}"
        print_line(f"In fresh starts, its gain over the defaults is {result.gain:+.1%} ({interval}).")
    elif result.verdict == "better":
        print_line("The defaults crashed, or met the targets at no load.")
    if result.changes_answers:
        print_line("Its FP8 cache can change the model's answers: check their quality before you use it.")
    if result.command:
        print_line(f"\n    {result.command}\n")
        print_line(f"It gave {result.output_tok_s:,.0f} tok/s within the targets, at {result.users:,} users.")
    print_paths(result)
