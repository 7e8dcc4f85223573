"""Short ways to ask the predictor, and made-up points to fit."""

import csv

from sweepfit import api
from sweepfit.configs.labels import Labels
from sweepfit.fit.calibrate import fit_points
from sweepfit.predict.answer import answers, means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.results.point import Point

SHIPPED = load_calibration()
LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100"}
LEVELS = (1, 4, 16, 32, 64, 128)
FIGURES = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")


def deployment(model="Llama-3.1-8B", gpu="H100", **columns):
    return deployment_of(Labels(**{"model": model, "gpu": gpu, "kv_dtype": "auto", **columns}))


def mean(load, **columns):
    return means(deployment(**columns), load, SHIPPED)


def answer(load, tails=False, **columns):
    return answers(deployment(**columns), [load], SHIPPED, tails)[0].as_row()


def point(users, **labels):
    """From a made-up server that is much slower than the shipped answer, and owes nothing to our model."""
    tpot, ttft = 10 + 0.15 * users, 80 + 1.2 * users
    figures = {"output_tok_s": users * 1e6 / (ttft + 999 * tpot), "tpot_mean_ms": tpot, "ttft_mean_ms": ttft}
    return LLAMA | {"input_tokens": 1000, "output_tokens": 1000, "concurrency": users} | figures | labels


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def ask(calibration=None, **flags):
    return api.predict(calibration=calibration, tails=False, **{"concurrency": 48} | flags)[0]


def calibrated(rows):
    return fit_points([Point(**row) for row in rows]).calibration
