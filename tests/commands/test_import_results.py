from sweepfit.api import check, import_results
from sweepfit.results import store
from sweepfit.results.load import load_points
from sweepfit.results.point import Point
from tests import support
from tests.support import tool_samples as tools
from tests.support.tool_samples import save

HIDDEN = (10, 10, 10, 10, 10, 10, 3, 0)


def test_importing_again_adds_nothing_and_corrects_labels(tmp_path):
    out, path = tmp_path / "out", save(tmp_path, "r.json", tools.vllm_json())
    import_results(path, out=out, gpu="H100", tp=2)
    import_results([path, path, save(tmp_path, "copy.json", tools.vllm_json())], out=out)
    import_results(save(tmp_path, "same_run.txt", tools.VLLM_CONSOLE), out=out)
    import_results(out, out=out)
    import_results(path, out=out, gpu="H200")
    assert [(point.gpu, point.tp) for point in store.read_points(out)] == [("H200", 2)]


def test_a_runs_console_text_does_not_hide_what_its_json_shows(tmp_path):
    save(tmp_path, "r.txt", tools.VLLM_CONSOLE)
    save(tmp_path, "r.json", tools.vllm_json(HIDDEN))
    assert [point["failed"] for point in check(tmp_path)] == [2]


def test_a_table_that_grew_adds_only_its_new_rows(tmp_path):
    rows = "concurrency,req_s\n1,1\n1,1\n2,2\n"
    assert len(import_results(save(tmp_path, "t.csv", rows), out=tmp_path / "out", model="a")) == 3
    assert len(import_results(save(tmp_path, "t.csv", rows + "4,3\n"), out=tmp_path / "out", model="a")) == 4
    assert len(import_results(save(tmp_path, "other.csv", rows), out=tmp_path / "out", model="b")) == 7


def test_two_runs_of_one_level_are_both_kept(tmp_path):
    for name, rate in (("a", 1.0), ("b", 1.05)):
        (tmp_path / name).mkdir()
        store.write_points(tmp_path / name, [Point(point_id="p1", sweep_id="s", concurrency=1, req_s=rate)])
    for _ in range(2):
        points = import_results([tmp_path / "a", tmp_path / "b"], out=tmp_path / "out")
        assert len({point["point_id"] for point in points}) == len(points) == 2


def test_the_commands_read_what_they_write(cli, tmp_path):
    save(tmp_path, "r.json", tools.vllm_json(HIDDEN))
    assert "--gpu" in cli("import", "r.json", "--out", "out", status=3).stderr
    stored = check(tmp_path / "out")
    for format in ("csv", "json"):
        text = cli("check", "out", "--format", format, status=3).stdout
        assert check(save(tmp_path, f"again.{format}", text)) == stored


def test_a_ramp_that_was_imported_as_users_is_corrected_and_not_added(tmp_path):
    path, out = support.SAMPLES / "faults/ramp.json", tmp_path / "out"
    (point,) = load_points(path)
    point.load_mode, point.concurrency, point.extra = "closed", 600, {}
    out.mkdir()
    store.write_points(out, [point])
    (again,) = import_results(path, out=out)
    assert (again["point_id"], again["concurrency"], again["load_mode"]) == (point.point_id, None, "open")


def test_a_flag_gives_the_load_to_a_run_that_was_imported_without_one(tmp_path):
    path = save(tmp_path, "r.json", tools.vllm_json(max_concurrency=None, request_throughput=0.8))
    for flags, load in (({}, None), ({"rate": 0.8}, 0.8), ({"gpu": "H100"}, 0.8)):
        (point,) = import_results(path, out=tmp_path / "out", **flags)
        assert (point["request_rate"], point["concurrency"], bool(point.get("irregular_load"))) == (
            load,
            None,
            not load,
        )
