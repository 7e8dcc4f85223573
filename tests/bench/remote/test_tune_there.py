import pytest

from sweepfit import api
from tests.support.campaigning import engines_alive, starts
from tests.support.tuning import seated


@pytest.mark.slow
def test_the_choosing_goes_on_at_one_rented_machine(box, no_real_sky, tmp_path):
    options = seated(tmp_path, default=5, other=18) | {"gpu": "H100", "sky": "runpod"}
    result = api.tune(**options)
    assert result["verdict"] == "better" and not result["errors"] and not engines_alive(tmp_path)
    assert result["command"].startswith("vllm serve fake --max-num-") and result["gain_lo"] > 0
    assert api.tune(**options)["trials"] == result["trials"] and len(starts(tmp_path)) == len(result["trials"])
    assert [line.split()[0] for line in (tmp_path / "sky-calls").read_text().splitlines()].count("launch") == 1
