from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table, say
from sweepfit.commands.report import ReportOptions, report

_COLUMNS = {
    "sweep": "title",
    "load in": "load_unit",
    "trusted to": "highest_trusted",
    "knee": "knee",
    "best": "best_load",
    "tok/s there": "output_tok_s",
    "$/M output": "usd_per_million_output_tokens",
    "invalid": "invalid",
}


def command(options: ReportOptions, format: Format) -> int:
    """Write one self-contained HTML report for one run or many. Exits 3 if a point is invalid."""
    written = report(options)
    if not print_data((written.sweeps or written.fleets) if format is Format.csv else written, format):
        for fleet in written.fleets:
            if fleet["impossible"]:
                print_line(f"{fleet['title']}: {fleet['impossible']}. Check --gpu and --tp.")
            elif isinstance(room := fleet["headroom"], dict):
                figures = "{value:.1f} times as much (80%: {low:.1f} to {high:.1f})".format(**room)
                caution = ", by a calibration that production has drifted from" if fleet["drifted"] else ""
                caution += ". Requests queued then, so the demand may have been higher" if fleet["queued"] else ""
                print_line(f"{fleet['title']}: the replicas at the peak could serve {figures}{caution}.")
        if rows := [[getattr(sweep, name) for name in _COLUMNS.values()] for sweep in written.sweeps]:
            print_table(list(_COLUMNS), rows)
        for target in dict.fromkeys(sweep.target for sweep in written.sweeps):
            say(f"Best is the most throughput with: {target}.")
    say(f"Wrote {written.report}")
    return SOME_POINTS_INVALID if any(sweep.invalid for sweep in written.sweeps) else 0
