"""`caravan doctor`: whether this machine is set up to serve well."""

import argparse

from caravan.errors import UserError
from caravan.terminal import count, one_line, print_json

SUMMARY = "check this machine's build, devices and memory"
DESCRIPTION = """Check this machine's build, devices and memory, and give the fix for each problem.
Exits with 1 if serving would fail."""
EXAMPLES = """
  caravan doctor
  caravan doctor --json | jq '.[] | select(.fix)'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings")


def run(arguments: argparse.Namespace) -> None:
    from dataclasses import asdict

    from caravan.cli.checkup import examine

    findings = examine()
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.state:9}{finding.check:12}{one_line(finding.detail)}")
            if finding.fix:
                print(f"{'':9}{'fix':12}{one_line(finding.fix)}")
    if problems := sum(finding.state == "problem" for finding in findings):
        raise UserError(f"{count(problems, 'problem')} would stop `caravan serve`")
