import pytest

from sweepfit import api
from sweepfit.bench.client.server import base_url

KEY = "sk-never-show-this"


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_have_v1(path):
    assert base_url(f"http://127.0.0.1:8000/proxy{path}") == "http://127.0.0.1:8000/proxy"


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1?key={KEY}", f"ftp://{KEY}", "http://"]
)
def test_a_bad_url_is_refused_and_not_echoed(url):
    with pytest.raises(api.InputError) as error:
        base_url(url)
    assert KEY not in str(error.value)
