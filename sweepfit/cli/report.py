from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table, say
from sweepfit.commands.report import ReportOptions, report
from sweepfit.results.sweeps import group

_COLUMNS = {
    "run": "name",
    "workload": "workload",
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
        for line in (*written.verdict.splitlines(), *(f"- {caution}" for caution in written.cautions), ""):
            print_line(line)
        workloads = group(written.sweeps, lambda sweep: sweep.workload)
        if rows := [sweep for alike in workloads for sweep in sorted(alike, key=lambda one: -(one.output_tok_s or 0))]:
            print_table(list(_COLUMNS), [[getattr(sweep, name) for name in _COLUMNS.values()] for sweep in rows])
        for target in dict.fromkeys(sweep.target for sweep in written.sweeps):
            say(f"Best is the most throughput with: {target}.")
    say(f"Wrote {written.report}")
    return SOME_POINTS_INVALID if any(sweep.invalid for sweep in written.sweeps) else 0
