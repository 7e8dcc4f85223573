"""Made-up days of a fleet's traffic, as the windows that `import --prometheus` gives."""

import math
from dataclasses import replace

import numpy as np

from sweepfit.predict.answer import means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import load_of
from sweepfit.results.point import Point
from sweepfit.results.production.demand import iso

MONDAY_S = 1_797_206_400  # 2026-12-14, midnight in UTC
DEPLOYMENT = Point(model="meta-llama/Llama-3.1-8B", gpu="H100", engine="vllm", engine_version="0.35.0")


def daily(hours):
    """A share of the peak: 1 at 15:00, and 0.2 at 03:00."""
    return 0.6 + 0.4 * np.cos(2 * np.pi * (hours - 15) / 24)


def made_up_windows(days=1, replicas=2, peak_req_s=10, window_s=1800, slowdown=lambda replica, hours: 1, **columns):
    """Not yet audited. `peak_req_s` is one replica's. Latencies are the shipped predictor's, times `slowdown`, with a
    noise of 2% that neighbours share. `columns` replace the defaults, such as gpu="A100" or input_tokens=4000."""
    random, calibration, windows = np.random.default_rng(0), load_calibration(), []
    usual = {"input_tokens": 1000, "output_tokens": 250, "cache_hit_measured": 0.3, "sweep_id": "made-up"}
    usual |= {"input_spread": 0.6, "output_spread": 0.6, "source": "sweepfit", "prompt_source": "production"}
    base = replace(DEPLOYMENT, load_mode="open", duration_s=window_s, preemptions=0, **usual | columns)
    deployment = deployment_of(base)
    for replica in range(replicas):
        noise = 0.0
        for number in range(round(days * 86_400 / window_s)):
            hours = (number + 0.5) * window_s / 3600
            requests = int(random.poisson(peak_req_s * daily(hours) * window_s))
            point = replace(base, replica=f"pod-{replica}", date=iso(MONDAY_S + number * window_s), extra={})
            point.point_id, point.succeeded, point.ttft_samples = f"window-{replica}-{number}", requests, requests
            point.request_rate = point.req_s = requests / window_s
            point.output_tok_s = point.req_s * point.output_tokens
            noise = 0.8 * noise + 0.6 * random.normal(0, 0.02)
            if requests:
                mean = means(deployment, replace(load_of(point), spread=0.6, input_spread=0.6), calibration)
                factor = math.exp(noise) * slowdown(replica, hours)
                point.ttft_mean_ms, point.tpot_mean_ms = factor * mean.ttft_ms, factor * mean.tpot_ms
                point.e2e_mean_ms, point.engine_running = factor * mean.e2e_ms, factor * mean.running
            windows.append(point)
    return windows
