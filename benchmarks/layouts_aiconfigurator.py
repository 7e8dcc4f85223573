"""NVIDIA's AIConfigurator on a sample of the rows with separate pools. Run it in that tool's own environment.

aic/bin/python benchmarks/layouts_aiconfigurator.py ../shared/data/public/disaggregated.csv > AICONFIGURATOR.csv
"""

import csv
import functools
import logging
import random
import sys
from pathlib import Path

from aiconfigurator.cli.api import cli_estimate
from aiconfigurator_core.sdk import perf_database

SAMPLE = 100
# It would read hundreds of files for each row, to find the same version.
perf_database.get_latest_database_version = functools.cache(perf_database.get_latest_database_version)


def estimate(row):
    asked = {name: round(float(row[name])) for name in row if name.startswith(("prefill_", "decode_", "isl", "osl"))}
    asked |= {name: row[name] for name in ("gemm_quant_mode", "moe_quant_mode")}
    for tables in ("SILICON", "HYBRID", "EMPIRICAL"):
        try:
            return cli_estimate(
                row["model_path"], row["system"], mode="disagg", backend_name=row["backend"], database_mode=tables,
                kvcache_quant_mode="fp8", **asked,
            )  # fmt: skip
        except Exception as error:  # it raises many types for what it does not support
            print(f"{tables}: {error}"[:200], file=sys.stderr)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    with Path(sys.argv[1]).open() as file:
        stated = [(index, row) for index, row in enumerate(csv.DictReader(file)) if row["decode_num_workers"]]
    print("row,ttft_ms,tpot_ms")
    for index, row in sorted(random.Random(0).sample(stated, SAMPLE)):
        if found := estimate(row):
            print(index, found.ttft, found.tpot, sep=",", flush=True)
