"""Records as the page's scripts read them: JSON objects, without what is unknown."""

from sweepfit.predict.prediction import Prediction, Unanswered
from sweepfit.predict.sizing.demand import usd_per_million
from sweepfit.results.gate import thin_percentiles
from sweepfit.results.point import COLUMNS, Point
from sweepfit.results.sweeps import e2e_ms, is_open, load_unit

Shown = dict[str, object]


def shown_point(point: Point, usd_per_hour: float | None = None) -> Shown:
    """With its cost, and what other tools leave out but their figures imply."""
    shown: Shown = {name: value for name, value in vars(point).items() if value is not None and name in COLUMNS}
    if is_open(point):
        shown.pop("concurrency", None)
        shown["load_unit"] = load_unit(point)
    if not point.flags:
        shown.pop("tokens_each_s", None)
    if thin := thin_percentiles(point):
        shown["few_samples"] = thin
    if point.tpot_mean_ms:
        shown.setdefault("request_tok_s", 1000 / point.tpot_mean_ms)
    if point.e2e_mean_ms is None and e2e_ms(point):
        shown |= {"e2e_mean_ms": e2e_ms(point), "latency_basis": "derived"}
    if point.num_requests and point.failed is not None:
        timeouts = point.timeouts or 0
        counts = {"timeouts": timeouts, "failed": point.failed - timeouts, "unfinished": point.unfinished or 0}
        counts["succeeded"] = max(0, point.num_requests - sum(counts.values()))
        shown["shares"] = {outcome: 100 * count / point.num_requests for outcome, count in counts.items()}
    if usd_per_hour:
        shown["usd_per_hour"] = usd_per_hour
        if point.output_tok_s:
            shown["tok_s_per_usd_hour"] = point.output_tok_s / usd_per_hour
            shown["usd_per_million_output_tokens"] = usd_per_million(point.output_tok_s, usd_per_hour)
    return shown


def shown_prediction(prediction: Prediction | Unanswered) -> Shown:
    """To six digits, which keeps a report small."""
    if not isinstance(prediction, Prediction):
        return {}
    figures = prediction.figure_columns() | {"pred_power_w": prediction.power_w and prediction.power_w.value}
    return {name: value and float(f"{value:.6g}") for name, value in figures.items()} | {"limit": prediction.limit}
