import subprocess
import sys

import pandas as pd
import pytest

from sweepfit.results.questions import read_questions
from tests.support import SAMPLES
from tests.support.tool_samples import save


@pytest.mark.parametrize(
    ("name", "gpu", "tp"), [("tp.csv", "H100", 4), ("isl.csv", None, None), ("doc.csv", "H100", None)]
)
def test_headings_mean_what_they_mean_to_check(caplog, name, gpu, tp):
    ((labels, _, error),) = read_questions(SAMPLES / "faults" / name)
    assert (labels.concurrency, labels.input_tokens, labels.output_tokens) == (32, 8000, 200)
    assert (labels.gpu, labels.tp, error, caplog.messages) == (gpu, tp, None, [])


def test_a_row_keeps_its_cells_and_its_own_error_and_drops_earlier_answers(tmp_path, caplog):
    text = "rate,tp,mine,ttft,pred_req_s,error\n2.5,2,a,7,1,old\ninf,many,b,8,1,\n"
    good, bad = read_questions(save(tmp_path, "q.csv", text))
    assert (good.labels.request_rate, good.error) == (2.5, None)
    assert good.cells == {"rate": 2.5, "tp": 2, "mine": "a", "ttft": "7"}
    assert (bad.labels.request_rate, bad.cells["tp"]) == (None, "many") and "line 3: tp" in bad.error
    assert ["mine" in message for message in caplog.messages] == [True]


def test_a_frame_its_parquet_and_a_results_folder(tmp_path):
    frame = pd.DataFrame({"Users": [8, None], "ISL": [100, 200]})
    frame.to_parquet(tmp_path / "q.parquet")
    for source in (frame, tmp_path / "q.parquet"):
        assert [(q.labels.concurrency, q.labels.input_tokens) for q in read_questions(source)] == [
            (8, 100),
            (None, 200),
        ]
    ((labels, cells, _),) = read_questions(SAMPLES / "results-v1")
    assert (labels.model, labels.concurrency, round(cells["output_tok_s"])) == ("tiny", 1, 107)


@pytest.mark.slow
def test_a_csv_needs_neither_pyarrow_nor_pandas():
    code = "import sys; from sweepfit.results.questions import read_questions; read_questions(sys.argv[1]); "
    code += "assert not sys.modules.keys() & {'pyarrow', 'pandas'}"
    subprocess.run([sys.executable, "-c", code, SAMPLES / "faults/tp.csv"], check=True)
