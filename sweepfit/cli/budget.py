"""A budget in the terminal."""

from sweepfit.cli.output import Format, print_data, print_line, print_table, say
from sweepfit.predict.sizing.budget import Budget, Planned
from sweepfit.predict.sizing.records import Sizing
from sweepfit.web.budget import headline, plan_table, workload_table


def print_plans(answer: Sizing) -> None:
    if isinstance(answer, Planned) and len(answer.plans) > 1:
        print_line()
        print_table(*plan_table(answer))
        print_line("\n".join(f"- {note}" for note in answer.plan_notes))


def print_budget(budget: Budget, format: Format) -> None:
    if format is Format.csv:
        print_data([{"name": name} | one.as_row() for name, one in budget.workloads.items()], format)
        say("\n".join([headline(budget), *budget.notes]))
    elif not print_data(budget, format):
        print_line(f"{headline(budget)}\n")
        print_table(*workload_table(budget))
        print_line()
        if len(budget.plans) > 1:
            print_table(*plan_table(budget))
            print_line()
        for name, one in budget.workloads.items():
            for warning in one.warnings:
                print_line(f"! {name}: {warning}")
        for note in (*budget.notes, "--report and --format json have each workload's working and assumptions."):
            print_line(f"- {note}")
