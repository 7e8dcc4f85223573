import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.bench.campaign.levels import levels_of
from sweepfit.commands.run import SHIPPED
from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign, load_campaign, shipped_names
from sweepfit.configs.server import ServerSpec
from sweepfit.configs.workload import Workload
from tests.support import SAMPLES

SAMPLE = SAMPLES / "campaign-v1.yaml"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("campaigns") / "mine.yaml"

    def write_and_load(text, **overrides):
        path.write_text(text)
        return load_campaign(path, **overrides)

    return write_and_load


def test_format_1_opens_whole_and_keeps_its_point_ids():
    campaign = load_campaign(SAMPLE)
    assert (campaign.max_points, campaign.budget_minutes, campaign.budget_usd) == (20, 90, 25)
    matrix, container, running = campaign.deployments[:4], *campaign.deployments[4:]
    assert [(d.gpu, d.weight_dtype) for d in matrix] == [(g, w) for g in ("H100", "H200") for w in ("auto", "fp8")]
    assert (matrix[0].vllm_version, matrix[0].gpu_count, matrix[0].env) == ("0.30", 4, {"VLLM_USE_DEEP_GEMM": "0"})
    assert (container.port, container.stop_command, running.url) == (8100, "./stop.sh {name}", "http://127.0.0.1:8000")
    assert [(w.input_tokens, w.cache_hit, w.concurrency, w.rate) for w in campaign.workloads] == [
        (2500, 0, (1, 64), ()),
        (2500, 0.7, (1, 64), ()),
        (None, 0, (), (2.5,)),
    ]
    # Were these to change, a folder from an earlier release could not be resumed.
    assert [step.point_id for step in levels_of(campaign, matrix[0])][::2] == [
        "d82035705258-c1-0",
        "0d44c88940c7-c1-0",
        "79a8285c3554-r2p5-0",
    ]


def test_the_shipped_campaigns_load_and_are_in_the_help():
    for name in shipped_names():
        assert load_campaign(name, model="tiny").workloads
        assert name.removesuffix("-gpu") in SHIPPED
    assert [d.gpu for d in load_campaign("gpt-oss-20b").deployments] == ["H100", "H200", "B200", "MI300X"]
    (long,) = load_campaign("long-protocol").workloads
    assert len(long.levels()) * (long.warmup_s + long.duration_s + long.cooldown_s) == 108 * 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deployment: []", r"line 1: unknown key 'deployment'. Did you mean deployments\?"),
        ("deployments:\n- model: m\n  gpus: H100", r"line 3: unknown key 'gpus'. Did you mean gpu\?"),
        ("deployments:\n- model: m\n  tp: [1, 0]", "line 3: tp should be at least 1"),
        ("deployments:\n- model: m\n  gpu: []", "line 3: gpu is an empty list"),
        ("deployments:\n- model: m\n  flags: [--max-num-seqs, 256]", "line 3: flags should be one string"),
        ("deployments:\n- model: m\n  flags: --tensor_parallel_size=2", "line 3: use the key tp"),
        ("deployments:\n- model: m\n  flags: --x 'open", "line 3: No closing quotation"),
        ("deployments:\n- model: --help", "line 2: model should be one line that does not start with a dash"),
        ("deployments:\n- gpu: H100", "line 2: a deployment needs a model or a url"),
        ("deployments:\n- url: http://127.0.0.1:1\n  flags: --x", "line 2: .* flags cannot apply"),
        ("deployments:\n- {model: big, gpu: cpu}", "line 2: the CPU engine"),
        ("deployments: [{model: m}]\nworkloads:\n- concurrency: [1, -4]", "line 3: concurrency should be at least 1"),
        ("deployments: [{model: m}]\nworkloads:\n- duration_s: .nan", "line 3: duration_s should be"),
        ("deployments: [{model: m}]\nworkloads:\n- {concurrency: 1, rate: 2}", "line 3: concurrency is a closed loop"),
        ("deployments: [{model: m}]\nworkloads:\n- prompts: gone.jsonl", "line 3: there is no file .*gone.jsonl"),
        ("deployments: [{model: m}]\nbudget_usd: -1", "line 2: budget_usd should be above 0"),
        ("format_version: 2\nnew_key: 1", "line 1: .*Upgrade it"),
        (f"deployments:\n- {{model: {list(range(999))}, tp: {list(range(999))}}}", "line 2: this makes over 2,000"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_names_its_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    "entry",
    [
        "flags: --api-key hunter22",
        "env: {HF_TOKEN: hunter22}",
        "env: {HTTPS_PROXY: 'http://me:hunter22@proxy'}",
        "command: docker run -e HF_TOKEN=hunter22 image",
        "url: 'http://me:hunter22@127.0.0.1:1'",
        "url: 'http://127.0.0.1:1/?key=hunter22'",
    ],
)
def test_a_secret_is_refused_and_not_repeated(load, entry):
    with pytest.raises(InputError, match=r"line 3: .*stored with the results") as caught:
        load(f"deployments:\n- model: m\n  {entry}")
    assert "hunter22" not in str(caught.value)


def test_arguments_take_the_place_of_keys(load):
    text = "deployments:\n- {model: [a, b], gpu: [H100, 4090]}\n- {model: c}\nworkloads: [{concurrency: '1, 8'}]"
    chosen = load(text, gpu="rtx 4090", tp=2)
    assert [(d.model, d.gpu, d.tp) for d in chosen.deployments] == [
        ("a", "4090", 2),
        ("b", "4090", 2),
        ("c", "rtx 4090", 2),
    ]
    assert chosen.workloads[0].concurrency == (1, 8)
    assert load(text, url="http://127.0.0.1:1").deployments == (ServerSpec(url="http://127.0.0.1:1"),)
    with pytest.raises(InputError, match="Give --gpu one of: H100, H200, B200, MI300X"):
        load_campaign("gpt-oss-20b", gpu="L4")
    with pytest.raises(InputError, match="budget_usd should be"):
        load(text, budget_usd=float("nan"))
    with pytest.raises(InputError, match="give --model or --url"):
        load_campaign("calibration")


def test_only_what_bears_on_speed_changes_a_point_id():
    def point_id(**keys):
        campaign = Campaign("c", (ServerSpec(**{"model": "m", "flags": "--a 1"} | keys),), (Workload(),))
        return levels_of(campaign, campaign.deployments[0])[0].point_id

    assert point_id() == point_id(flags="--a  '1'", usd_per_gpu_hour=2, start_s=5, port=8001)
    changes = [{"tp": 2}, {"env": {"A": "1"}}, {"command": "x"}, {"vllm_version": "0.26"}, {"random_weights": True}]
    assert len({point_id(), *(point_id(**change) for change in changes)}) == 1 + len(changes)


VALUES = st.sampled_from(
    ["m", "1", "0", "-1", "1e999", "[]", "[[1]]", "{}", "{a: [1]}", "~", "true", "'--a \"'", '"\\0"', "~x/y"]
)


@pytest.mark.slow
@given(
    st.dictionaries(st.sampled_from(list(ServerSpec.model_fields)), VALUES, max_size=2),
    st.dictionaries(st.sampled_from(list(Workload.model_fields)), VALUES, max_size=2),
)
def test_any_value_is_taken_or_refused_with_its_line(load, deployment, workload):
    entries = [", ".join(map(": ".join, entry.items())) for entry in ({"model": "m"} | deployment, workload)]
    try:
        assert load("deployments: [{{{}}}]\nworkloads: [{{{}}}]".format(*entries)).workloads[0].levels()
    except InputError as error:
        assert ", line " in str(error)


def test_a_quoted_version_and_a_blank_description_are_read(tmp_path):
    (path := tmp_path / "c.yaml").write_text('format_version: "1"\ndescription:\ndeployments: [{model: m}]')
    assert load_campaign(path).deployments[0].model == "m"


@pytest.mark.parametrize("url", ["ftp://box", "http://two words", "http://"])
def test_a_bad_url_is_refused_by_its_line(tmp_path, url):
    (path := tmp_path / "c.yaml").write_text(f"deployments:\n  - url: box:8000/v1\n  - url: {url}")
    with pytest.raises(InputError, match="line 3: url should be such as"):
        load_campaign(path)


def test_flags_pasted_from_a_web_page(load):
    (server,) = load("deployments:\n- model: m\n  flags: --max-model-len\xa08192").deployments
    assert server.number("--max-model-len") == 8192


def test_a_list_with_thousands_separators_is_refused(cli):
    error = cli("run", SAMPLES / "faults" / "comma.yaml", "--dry-run", status=2).stderr
    assert "line 6" in error and "Write 1024 for 1,024" in error


@pytest.mark.parametrize(
    "workload",
    [
        "concurrency: 1,024",
        "concurrency: 1 024",
        "input_tokens: 8,192",
        "input_tokens: [8,192, 16,384]",
        "input_tokens: [512, 1,536]",
        "input_tokens: [1, 024, 4, 096]",
        "input_tokens: ['1,024']",
        "{input_tokens: 8,192, output_tokens: 5}",
        '{"input_tokens": [1,024, 4,096]}',
    ],
)
def test_no_grouped_number_is_read_as_two(load, workload):
    with pytest.raises(InputError, match=r"line 3: .*comma.* 1024"):
        load(f"deployments: [{{model: m}}]\nworkloads:\n- {workload}")


@pytest.mark.parametrize("users", ["[1,128]", "1,128", "[1, 128]", "'1, 128'", "[1,\n   128]"])
def test_a_list_needs_no_spaces(load, users):
    (workload,) = load(f"deployments: [{{model: m}}]\nworkloads:\n- concurrency: {users}").workloads
    assert workload.concurrency == (1, 128)


def test_numbers_read_as_in_flags(load):
    campaign = load("deployments: [{model: m}]\nworkloads: [{input_tokens: 8K, cache_hit: 70%}]\nbudget_usd: 1k")
    assert (campaign.workloads[0].input_tokens, campaign.workloads[0].cache_hit) == (8000, 0.7)
    assert campaign.budget_usd == 1000
    with pytest.raises(InputError, match="line 2: budget_minutes"):
        load("deployments: [{model: m}]\nbudget_minutes: 1m")
