from sweepfit.cli.output import Format, print_data, print_line
from sweepfit.commands.doctor import DoctorOptions, doctor


def command(options: DoctorOptions, format: Format) -> int:
    """Check that a machine can run a campaign, and download nothing. Exits 1 on a problem."""
    findings = doctor(options)
    problems = sum(finding.status == "problem" for finding in findings)
    if not print_data(findings, format):
        for finding in findings:
            print_line(f"{finding.status:<9} {finding.check:<9} {finding.message}")
        verdict = f"Problems that would stop a run: {problems}." if problems else "No problem was found."
        print_line(verdict if findings else "It starts no engine on a GPU, so there is nothing to check.")
    return 1 if problems else 0
