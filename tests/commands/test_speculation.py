import pytest

from sweepfit.api import InputError, memory, predict, size

SERVER = {"model": "Llama-3.3-70B", "gpu": "h200", "tp": 2}
SPECULATIONS = [
    {"spec_decode": "tokens=2,acceptance=0.8,draft_cost=0.05"},
    {"spec_decode": "mtp", "draft_tokens": 5},
    {"draft_model": "Llama-3.2-1B", "acceptance": "85%"},
]


@pytest.mark.parametrize("speculation", SPECULATIONS)
def test_the_three_commands_agree(speculation):
    asked = SERVER | speculation | {"input_tokens": 100, "output_tokens": 2000}
    asked |= {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}  # or `size` would choose its own
    for users in (1, 10_000):  # the second fills the KV pool, from which a draft takes its memory
        point = size(**asked, concurrency=users)["operating_point"]
        (row,) = predict(**asked, concurrency=round(point["running"]), tails=False)
        assert point["tpot_ms"] == pytest.approx(row["pred_tpot_mean_ms"], rel=1e-3)
    (alone,) = predict(**asked, concurrency=1, tails=False)
    token_ms = memory(**SERVER, **speculation, context=1100)["token_ms"]
    assert token_ms == pytest.approx(alone["pred_tpot_mean_ms"], rel=0.01)
    assert token_ms < 0.8 * memory(**SERVER, context=1100)["token_ms"]


def test_figures_alone_speed_up_llama_cpp_and_take_no_memory():
    asked = {"model": "Llama-3.1-8B-Q4_K_M", "gpu": "4090"}
    plain, free, dear = memory(**asked), *(memory(**asked, spec_decode=f"draft_cost={cost}") for cost in (0, 1))
    assert dear["tok_s"] < plain["tok_s"] < free["tok_s"]
    assert free["devices"] == plain["devices"]


def test_a_flag_overrides_spec_decode_and_says_so(caplog):
    overridden = memory(**SERVER, spec_decode="tokens=5,acceptance=0.9", draft_tokens=2)
    assert overridden == memory(**SERVER, spec_decode="tokens=2,acceptance=0.9")
    (warning,) = caplog.messages
    assert "draft_tokens" in warning


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({"spec_decode": "tokens=2", "draft_model": "Llama-3.2-1B"}, "draft_model"),
        ({"spec_decode": "speed=2"}, "spec_decode"),
        ({"spec_decode": "acceptance=7"}, "acceptance"),
    ],
)
def test_nonsense_names_its_field(asked, field):
    for command, load in ((predict, {"rate": 1}), (size, {"tokens_per_day": "1B"}), (memory, {})):
        with pytest.raises(InputError) as raised:
            command(**SERVER, **load, **asked)
        assert raised.value.field == field
