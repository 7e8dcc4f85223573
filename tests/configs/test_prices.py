import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.prices import load_prices


def test_prices_are_dated_and_can_be_overridden(tmp_path):
    assert all(price.as_of and price.source and "Vast" not in price.provider for price in load_prices().values())
    path = tmp_path / "prices.csv"
    path.write_text("Our quotes\nGPU;USD per GPU hour\nh100;2,5\nt4;0,2\n")
    own = load_prices(path)
    assert (own["H100 SXM"].usd_per_gpu_hour, own["T4"].usd_per_gpu_hour) == (2.5, 0.2)
    assert own["L4"] == load_prices()["L4"]
    path.write_text("gpu,usd_per_gpu_hour\nh1000,2\n")
    with pytest.raises(InputError, match="line 2"):
        load_prices(path)
