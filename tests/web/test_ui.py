import base64
import csv
import http.client
import itertools
import json
import re
import shutil
import socket
import sys
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from sweepfit.api import InputError, fit, memory, ui
from sweepfit.web.forms import FORMS, Inputs, example, fields
from sweepfit.web.own import MAX_FILES
from sweepfit.web.page import to_json
from sweepfit.web.routes import ROUTES
from sweepfit.web.views import Views
from tests.support import SAMPLES
from tests.support.browser import NARROW, WIDE, chromium, downloaded, overflows, served, watched_page
from tests.web.test_report import write_run

SAMPLE = SAMPLES / "ui-configurations-v1.json"
CONFIGURATIONS = json.loads(SAMPLE.read_text())["configurations"]
CONFIG = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
CONFIG |= {"vocab_size": 1000, "model_type": "llama"}
expect.set_options(timeout=30_000)

touched = None


def _record(event, arguments):
    if touched is not None and event in ("open", "socket.getaddrinfo", "socket.connect"):
        touched.append((event, str(arguments[0])))
        if event != "open":
            raise OSError("the page's requests may not reach the network")


sys.addaudithook(_record)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    shutil.copy(files("sweepfit.results") / "data" / "h200.csv", folder)
    write_run(folder / "runs" / "first", model="<img src=x>")
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with served("h200.csv", "runs", cwd=folder) as url:
        yield url


@pytest.fixture(scope="module")
def views():
    return Views([], None)


def ask(views, view, **changes):
    return views.answer(view, Inputs(**example(view) | changes))


def test_every_field_of_the_first_format_is_still_in_its_form():
    for saved in CONFIGURATIONS:
        assert saved["inputs"].keys() - {"cards"} <= {field["name"] for field in fields(saved["view"])}
        for card in saved["inputs"].get("cards", ()):
            assert card.keys() <= {field["name"] for field in fields("memory", of_card=True)}


@pytest.mark.parametrize(
    ("view", "changes", "field"),
    [
        ("size", {"demand": "-3"}, "demand"),
        ("size", {"demand": ""}, "demand"),
        ("size", {"demand_unit": "trace"}, "demand_unit"),
        ("size", {"cache_hit": "1.7"}, "cache_hit"),
        ("size", {"tp": "3"}, "tp"),
        ("size", {"draft_model": "nothing"}, "draft_model"),
        ("predict", {"demand": "1,2,4"}, "demand"),
        ("predict", {"gpu": ""}, "gpu"),
        ("memory", {"kv_heads": "7"}, "kv_heads"),
        ("memory", {"layers": "2,heads=4"}, "layers"),
        ("memory", {"cards": [{"gpu": "rtx4090"}, {"gpu": "rtx4090", "tflops": "nan"}]}, "cards.1.tflops"),
        ("memory", {"cards": [{"gpu": "nothing"}]}, "cards.0.gpu"),
        ("memory", {"cards": [], "ram_gib": ""}, "ram_gib"),
    ],
)
def test_an_error_names_the_forms_field(views, view, changes, field):
    with pytest.raises(InputError) as error:
        ask(views, view, **changes)
    assert error.value.field == field


ODD = st.sampled_from(["", "0", "-1", "1", "0.5", "3", "1e-9", "1e9", "1e400", "nan", "1T", "mtp", "a,b=c", "\0", "½"])


@given(st.data())
@pytest.mark.slow
def test_anything_typed_gets_an_answer_or_a_plain_error(views, data):
    view = data.draw(st.sampled_from(["size", "predict", "memory"]))
    changes = data.draw(st.dictionaries(st.sampled_from([field["name"] for field in fields(view)]), ODD, max_size=2))
    try:
        assert json.loads(to_json(ask(views, view, **changes)))["command"].startswith(f"sweepfit {view} ")
    except InputError as error:
        assert "\n" not in str(error)


def test_an_absurd_fleet_is_still_an_answer(views):
    changes = {"model": "", "demand": "1e9", "input_tokens": "1e6", "tokens_per_gpu_s": "0.001", "utilization": "0.001"}
    assert json.loads(to_json(ask(views, "size", **changes)))["answer"]["gpus"] > 2**64


@pytest.mark.slow
def test_neither_a_request_nor_a_runs_label_makes_it_read_a_path_or_the_network(tmp_path, monkeypatch):
    outside = tmp_path / "outside"
    write_run(outside)
    (outside / "config.json").write_text(json.dumps(CONFIG))
    (outside / "card.yaml").write_text("{memory_gib: 24, bandwidth_gb_s: 1000, tflops: 100}")
    write_run(tmp_path / "given", model=str(outside), gpu=str(outside / "card.yaml"))
    monkeypatch.setitem(globals(), "touched", [])
    views = Views([tmp_path / "given"], None)
    assert ask(views, "results", run=str(tmp_path / "given"))["answer"]["sweeps"]
    for name in (str(outside), str(outside / "config.json"), str(outside / "card.yaml"), "someone/unknown"):
        asked = [(view, {field: name}) for view in ("size", "predict") for field in ("model", "gpu")]
        asked += [("memory", {"model": name}), ("memory", {"draft_model": name}), ("results", {"run": name})]
        for view, changes in [*asked, ("memory", {"cards": [{"gpu": name}]})]:
            with pytest.raises(InputError):
                ask(views, view, **changes)
        for kind in ("config", "trace", "prices", "calibration"):
            with pytest.raises(InputError, match="does not have"):
                ask(views, "size", **{kind: name})
    assert not [(event, what) for event, what in touched if event != "open" or "outside" in what]
    memory(model=outside)
    assert ("open", str(outside / "config.json")) in touched, "the command does read it, and the hook sees that"


@pytest.mark.parametrize("labels", [{}, {"model": "tiny", "gpu": "CPU"}], ids=["described", "undescribed"])
@pytest.mark.slow
def test_predict_opens_on_the_users_calibration_with_their_points(tmp_path, labels):
    fit(write_run(tmp_path / "run", **labels), out=tmp_path / "fit.json")
    views = Views([tmp_path / "run"], tmp_path / "fit.json")
    inputs = views.page_data()["examples"]["predict"]
    reply = views.answer("predict", Inputs(**inputs))
    assert reply["answer"]["row"]["basis"] == "measured"
    assert [point["valid"] for point in reply["answer"]["measured"][0]["points"]] == [True] * 6 + [False]
    assert reply["command"].endswith(f"--calibration {tmp_path / 'fit.json'}")
    if not labels:
        assert not views.answer("predict", Inputs(**inputs | {"input_tokens": "900"}))["answer"]["measured"]


@pytest.mark.slow
def test_a_run_that_is_still_being_measured_is_read_again(tmp_path):
    views = Views([write_run(tmp_path, [(1, 10, 0)], model="mine")], None)
    write_run(tmp_path, model="mine")
    assert len(ask(views, "results", run=str(tmp_path))["answer"]["sweeps"][0]["points"]) == 7


def status(url, body=None, path="/answer", method="POST", **headers):
    connection = http.client.HTTPConnection(url.split("/")[2], timeout=30)
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        connection.close()
        return response.status


def test_the_server_answers_only_its_own_page(url):
    question = json.dumps({"view": "predict", "inputs": example("predict")})
    assert status(url, question, Origin=url.rstrip("/")) == 200
    assert status(url, question, Host="localhost:9000", Origin="http://localhost:9000") == 200
    for host in ("other.invalid", "localhost.other.invalid", "127.0.0.1@other.invalid"):
        assert status(url, path="/", method="GET", Host=host) == 403
    for origin in ("http://other.invalid", "http://127.0.0.1:1", "null"):
        assert status(url, question, Origin=origin) == 403
    assert status(url, question, Content_Type="text/plain") == 415
    assert status(url, path="/h200.csv", method="GET") == 404
    for body in ("", "[" * 50_000, '{"view": "size", "inputs": {"model": {"base": "x"}}}', b"\xff"):
        assert status(url, body) == 400


def test_an_oversized_request_is_refused_before_its_body_is_sent(url):
    assert status(url, Content_Length=str(10**10)) == 413
    assert status(url, iter([b" " * (ROUTES["/answer"].max_bytes + 1)])) == 413


@pytest.mark.slow
def test_a_taken_port_and_a_missing_folder_are_explained(sweepfit):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in sweepfit("ui", "--no-browser", "--port", taken.getsockname()[1], status=2).stderr
    with pytest.raises(InputError, match="nowhere"):
        ui("nowhere", port=0, no_browser=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    with watched_page(browser, url, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.goto(url)
        yield page


def go(page, view):
    page.get_by_role("navigation").get_by_role("button", name=FORMS[view]["title"]).click()
    page.wait_for_selector(".answer[aria-busy=false]")


def field(page, name):
    control = page.locator(f'.inputs [name="{name}"]')
    control.evaluate("node => { while (node = node.parentNode.closest('details')) node.open = true }")
    return control


def tile(page, label):
    return page.locator(".tile", has=page.locator("dt").get_by_text(label, exact=True)).locator(".value")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.mark.browser
@pytest.mark.parametrize(("viewport", "scheme"), [(WIDE, "light"), (NARROW, "dark")], ids=["wide", "narrow"])
def test_every_view_opens_on_an_answer_that_fits_the_screen(page, viewport, scheme):
    page.set_viewport_size(viewport)
    page.emulate_media(color_scheme=scheme)
    for view, command in (("size", "size"), ("predict", "predict"), ("memory", "memory"), ("results", "report")):
        go(page, view)
        expect(page.locator(".canvas > svg").first).to_be_visible()
        expect(page.locator(".answer code").last).to_contain_text(f"sweepfit {command} ")
        assert not overflows(page)
        assert not re.search("NaN|undefined|null", page.locator("main").inner_text())
    field(page, "run").select_option("runs/first")
    expect(page.locator("p.lead")).to_contain_text("<img src=x>")
    go(page, "predict")
    expect(page.locator(".legend").first).to_contain_text("Measured: meta-llama/Llama-3.1-8B, H200")


@pytest.mark.browser
def test_a_fleet_follows_the_typing_and_a_bad_field_keeps_the_rest(page):
    command, first = page.locator(".answer > section:last-child code"), page.get_by_title("Use this option").first
    gpus = first.locator("xpath=ancestor::tr/td[3]").inner_text()
    first.click()
    expect(command).to_contain_text("--kv-dtype fp8")
    expect(tile(page, "GPUs")).to_have_text(gpus)
    expect(page.locator(".settings")).to_contain_text("KV cachefp8 can change the model's answers")
    expect(page.locator("[name=option_kv]")).to_be_visible()
    field(page, "gpu").fill("H100 SXM")
    expect(command).to_contain_text("H100")
    expect(command).not_to_contain_text(re.compile("--kv-dtype|--tp "))
    field(page, "tp").fill("1")
    field(page, "cache_hit").fill("70%")
    field(page, "tokens_per_gpu_s").press_sequentially("18000")
    expect(tile(page, "GPUs")).to_have_text("2")
    field(page, "cache_hit").fill("1.7")
    expect(page.locator("#field-cache_hit-error")).to_contain_text("at most 1")
    expect(field(page, "cache_hit")).to_be_focused()
    expect(field(page, "tokens_per_gpu_s")).to_have_value("18000")
    field(page, "cache_hit").fill("0")
    expect(tile(page, "GPUs")).to_have_text("4")
    expect(page.locator("#field-cache_hit-error")).to_be_empty()
    field(page, "tokens_per_gpu_s").fill("")
    field(page, "tpot_target_ms").fill("0.5")
    expect(page.locator(".answer")).to_contain_text("No fleet meets this")


@pytest.mark.browser
def test_conversations_get_their_cliff_on_each_gpu_and_in_a_fleets_report(page, browser, tmp_path):
    go(page, "predict")
    field(page, "workload").select_option("chat")
    field(page, "gpu").fill("h100,h200")
    expect(page.locator(".legend").first).to_contain_text("H200 SXM")
    expect(page.locator("figure", has_text="found in the cache").locator(".band path")).to_have_count(2)
    saved = downloaded(page, page.get_by_role("button", name="Save “By load” as CSV")).decode("utf-8-sig")
    rows = [row for row in csv.DictReader(saved.splitlines()) if row["Load"] == "32 users"]
    assert [row["GPU"] for row in rows] == ["H100 SXM", "H200 SXM"]
    for row, name in itertools.product(rows, ("Mean TPOT, ms", "Output tokens a dollar")):
        assert float(row[f"{name}, low"]) < float(row[name]) < float(row[f"{name}, high"])

    go(page, "size")
    for name, text in (("model", "meta-llama/Llama-3.1-8B"), ("gpu", "h100,h200"), ("demand", "2")):
        field(page, name).fill(text)
    field(page, "workload").select_option("chat")
    path = tmp_path / "report.html"
    path.write_bytes(downloaded(page, page.get_by_role("button", name="Download report")))
    with watched_page(browser, path.as_uri()) as other:
        other.goto(path.as_uri())
        titles = ["How to run", "found in the cache", "first token", "each choice", "moves", "speed costs", "options"]
        expect(other.locator("h3")).to_contain_text(titles)
        expect(other.locator("figure", has_text="What moves")).to_contain_text("Pause before a turn")
        assert not re.search("NaN|undefined|null", other.locator("main").inner_text())


@pytest.mark.browser
def test_will_it_fit_steps_through_layers_and_edits_presets(page):
    go(page, "memory")
    progress = page.get_by_label("Time so far")
    assert progress.evaluate("bar => bar.position") < 1
    page.get_by_role("button", name="Next").press("Enter")
    assert progress.evaluate("bar => bar.position") == 1
    expect(page.locator(".hop")).to_contain_text("of activations")

    row = page.get_by_role("row").filter(has_text="32K")
    row.hover()
    expect(field(page, "context")).to_have_value("8192")
    row.get_by_role("cell").nth(2).click()
    expect(field(page, "context")).to_have_value("32768")

    field(page, "model").fill("meta-llama/Llama-3.1-8B")
    expect(field(page, "layers")).to_have_attribute("placeholder", "32")
    expect(tile(page, "KV cache")).to_have_text("4 GiB")
    field(page, "layers").fill("64")
    expect(tile(page, "KV cache")).to_have_text("8 GiB")

    press(page, "Add a card")
    field(page, "cards.2.memory_gib").fill("6")
    for _ in range(2):
        press(page, "Remove card 1")
    expect(tile(page, "Verdict")).to_have_text("Does not fit")
    expect(tile(page, "Speed for one sequence")).to_have_count(0)
    expect(page.locator(".answer code")).to_contain_text("RTX 3090,memory_gib=6")
    field(page, "ram_gib").fill("32")
    expect(tile(page, "Verdict")).to_have_text("Spills into RAM")
    expect(page.locator(".tile", has_text="Longest context on the cards")).to_contain_text("limited by memory")


@pytest.mark.browser
def test_six_configurations_are_saved_compared_exported_and_imported(page, browser, url):
    go(page, "predict")
    names = ["=1+1", "<img src=x>", "c", "d", "e", "f"]
    for users, name in enumerate(names, 1):
        field(page, "demand").fill(str(users))
        page.get_by_label("Name of this configuration").fill(name)
        press(page, "Save")
    page.reload()
    expect(page.locator(".saved-name")).to_have_text(names)
    table = downloaded(page, page.get_by_role("button", name="Save “Comparison” as CSV")).decode().splitlines()
    assert table[1].startswith('"\'=1+1",')
    assert len(next(csv.reader(table[1:]))) <= 11
    speeds = [float(line.split(",")[2]) for line in table[1:]]
    assert speeds == sorted(set(speeds))
    exported = downloaded(page, page.get_by_role("button", name="Export JSON"))

    with watched_page(browser, url) as other:
        other.goto(url)
        go(other, "predict")

        def bring_in(data):
            other.locator(".save [type=file]").set_input_files(
                {"name": "a.json", "mimeType": "text/plain", "buffer": data}
            )

        bring_in(exported.decode().encode("utf-16"))
        expect(other.locator(".saved-name")).to_have_text(names)
        for data, why in (
            (exported[:90], "cut short"),
            (exported.replace(b'"version": 1', b'"version": 9'), "upgrade"),
        ):
            bring_in(data)
            expect(other.locator("section p.error")).to_contain_text(why)
        bring_in(exported.replace(b'"demand": "6"', b'"demand": "60"'))
        expect(other.locator(".saved-name")).to_have_text([*names, "f (2)"])
        press(other, "Delete c")
        press(other, "Open d")
        expect(field(other, "demand")).to_have_value("4")
        expect(other.locator(".saved-name")).to_have_count(6)


@pytest.mark.browser
def test_a_link_restores_every_view_and_a_report_stands_alone(page, browser, url, tmp_path):
    field(page, "model").fill("<b>é</b>")
    go(page, "predict")
    field(page, "demand").fill("77")
    press(page, "Copy link")
    expect(page.locator("#toast")).to_have_text("Link copied")
    link = page.evaluate("navigator.clipboard.readText()")
    with watched_page(browser, url) as other:
        other.goto(link)
        expect(other.locator(".answer")).to_contain_text("At 77 users")
        speed = tile(other, "Output tokens/s").inner_text()
        other.get_by_role("button", name="Size a fleet").click()
        expect(other.locator("#field-model-error")).to_contain_text("<b>é</b>")
        other.goto(link[:-20])
        expect(other.locator("#toast")).to_contain_text("Cannot open that link")

    path = tmp_path / "report.html"
    path.write_bytes(downloaded(page, page.get_by_role("button", name="Download report")))
    with watched_page(browser, path.as_uri()) as other:
        other.goto(path.as_uri())
        expect(tile(other, "Output tokens/s")).to_have_text(speed)
        expect(other.locator(".facts")).to_contain_text("77")
        assert json.loads(other.locator("pre").first.text_content())["configurations"][0]["inputs"]["demand"] == "77"


@pytest.mark.browser
def test_the_first_formats_link_and_file_still_open(page, url):
    page.goto(url + (SAMPLES / "ui-link-v1.txt").read_text().strip())
    expect(tile(page, "KV cache")).to_have_text("1 GiB")
    expect(field(page, "cards.0.memory_gib")).to_have_value("48")
    go(page, "size")
    expect(tile(page, "GPUs")).to_have_text("2")
    page.locator(".save [type=file]").set_input_files(SAMPLE)
    expect(page.get_by_role("row").filter(has_text="Own figure")).to_contain_text("772")
    for saved in CONFIGURATIONS:
        go(page, saved["view"])
        press(page, f"Open {saved['name']}")
        page.wait_for_selector(".answer[aria-busy=false]:not([inert])")
        assert not re.search("NaN|undefined|null", page.locator("main").inner_text())
    assert b'"view": "results"' in downloaded(page, page.get_by_role("button", name="Export JSON"))


def give(page, event, name=None, text=""):
    """As a drop or a paste of a file, or with no name, of text."""
    script = """([event, name, text]) => {
      const data = new DataTransfer();
      if (name) data.items.add(new File([text || new Uint8Array(51e6)], name));
      else data.setData("text/plain", text);
      const init = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
      document.activeElement.dispatchEvent(new (event === "drop" ? DragEvent : ClipboardEvent)(event, init));
    }"""
    page.evaluate(script, [event, name, text])


def make_the_server_forget(url):
    for usd in range(1, MAX_FILES + 1):
        content = base64.b64encode(f"gpu,usd_per_gpu_hour\nL4,{usd}".encode()).decode()
        assert status(url, json.dumps({"name": "p.csv", "content": content}), "/file") == 200


@pytest.mark.browser
def test_files_are_dropped_and_pasted_and_the_browser_keeps_them(page, browser, url):
    page.set_viewport_size(NARROW)
    command = page.locator(".answer > section:last-child code")
    field(page, "demand").fill("1,000")
    give(page, "paste", text="gpu\tusd_per_gpu_hour\nH100\t1.25\n")
    expect(page.locator(".answer")).to_contain_text("$1.25")
    go(page, "memory")
    give(page, "drop", "config.json", json.dumps(CONFIG))
    expect(command).to_contain_text("--model config.json")
    field(page, "context").fill("1,024")
    for name, text, why in (("config.json", json.dumps(CONFIG)[:-1], "not valid JSON"), ("big.csv", "", "51 MB")):
        give(page, "drop", name, text)
        expect(page.locator(".refusal")).to_contain_text(why)
    expect(field(page, "config")).to_have_value("config.json")
    expect(field(page, "context")).to_have_value("1,024")
    assert not overflows(page)

    go(page, "memory")
    make_the_server_forget(url)
    with watched_page(browser, url) as other:
        other.goto(page.url)
        expect(other.locator("#field-config-error")).to_contain_text("does not have “config.json”")
    page.reload()
    expect(command).to_contain_text("--model config.json")
    press(page, "Remove config.json")
    expect(command).to_contain_text("--model meta-llama/")


@pytest.mark.browser
def test_hugging_face_is_asked_only_on_a_click(page):
    asked = []

    def hub(route):  # stands in for it: nothing leaves the browser
        asked.append(route.request.url)
        route.fulfill(json=CONFIG, headers={"Access-Control-Allow-Origin": "*"})

    page.route("https://huggingface.co/**", hub)
    go(page, "memory")
    field(page, "model").fill("someone/new-FP8")
    expect(page.locator("#field-model-error")).to_contain_text("not a shipped model")
    assert not asked
    press(page, "Fetch it from Hugging Face")
    expect(page.locator(".answer > section:last-child code")).to_contain_text("--model someone/new-FP8")
    expect(page.locator(".answer")).to_contain_text("parameters in fp8")
    assert asked == ["https://huggingface.co/someone/new-FP8/resolve/main/config.json"]


@pytest.mark.browser
def test_what_is_folded_is_summed_up_and_what_is_replaced_comes_back(page):
    field(page, "usd_per_gpu_hour").fill("$2.50")
    page.get_by_text("Price and headroom").click()
    expect(page.locator("summary", has_text="Price and headroom")).to_contain_text(
        "$ a GPU-hour: $2.50", use_inner_text=True
    )
    press(page, "Reset")
    press(page, "Undo")
    expect(field(page, "usd_per_gpu_hour")).to_have_value("$2.50")

    go(page, "predict")
    for name, edits in (
        ("a", {}),
        ("b", dict.fromkeys(("demand", "tp", "dp", "input_tokens"), "2")),
        ("b", {"tp": "4"}),
    ):
        for key, text in edits.items():
            field(page, key).fill(text)
        page.get_by_label("Name of this configuration").fill(name)
        press(page, "Save")
    last = page.get_by_role("region", name="Comparison").get_by_role("row").last
    expect(last).to_contain_text("Prompt tokens: 2; GPUs a replica (TP): 4")
    press(page, "Bring back b")
    expect(last).to_contain_text("GPUs a replica (TP): 2")
    press(page, "Delete a")
    press(page, "Bring back a")
    expect(page.locator(".saved-name")).to_have_text(["a", "b"])


@pytest.mark.browser
def test_an_older_links_figures_do_not_outlive_their_preset(page, url):
    inputs = {"model": "meta-llama/Llama-3.1-8B", "layers": "32", "kv_heads": "4", "cards": [{"gpu": "RTX 4090"}]}
    link = {"format": "sweepfit-ui", "version": 1, "view": "memory", "inputs": {"memory": inputs}}
    page.goto(f"{url}#{base64.urlsafe_b64encode(json.dumps(link).encode()).decode().rstrip('=')}")
    expect(tile(page, "KV cache")).to_have_text("0.5 GiB")
    expect(field(page, "layers")).to_have_value("")
    expect(field(page, "kv_heads")).to_have_value("4")
    field(page, "model").fill("")
    expect(page.locator("#field-params-error")).to_contain_text("needs a name")
    expect(field(page, "layers")).to_have_attribute("placeholder", "")


@pytest.mark.browser
def test_every_option_that_can_be_clicked_gives_its_own_cost(page):
    options = page.get_by_title("Use this option")
    expect(options.nth(3)).to_be_visible()
    for index in range(options.count()):
        cost = options.nth(index).locator("xpath=ancestor::tr/td[4]").inner_text()
        options.nth(index).click()
        expect(tile(page, "Cost a month")).to_have_text(cost)
        press(page, "Reset")
        expect(tile(page, "GPUs")).to_have_text("20")


@pytest.mark.browser
def test_a_price_or_a_figure_goes_with_what_it_described(page):
    command = page.locator(".answer > section:last-child code")
    field(page, "usd_per_gpu_hour").fill("1.80")
    field(page, "gpu").fill("B200")
    expect(field(page, "usd_per_gpu_hour")).to_have_value("")
    go(page, "memory")
    for name, text in (("cards.0.memory_gib", "16"), ("weight_bits", "3"), ("layers", "40")):
        field(page, name).fill(text)
    field(page, "cards.0.gpu").fill("RTX 3090")
    field(page, "weight_dtype").fill("q8_0")
    expect(command).to_contain_text("Instruct,layers=40 --gpu 'RTX 3090' --gpu 'RTX 3090' --weight-dtype q8_0")
    expect(page.locator(".tile", has_text="Verdict")).to_contain_text("on 2 \xd7 RTX 3090 (24 GiB)")
    give(page, "drop", "config.json", json.dumps(CONFIG))
    expect(command).to_contain_text("--model config.json --gpu")
    press(page, "Remove config.json")
    assert page.evaluate("fileStore((files) => files.count())") == 0
    go(page, "predict")
    expect(field(page, "model")).to_be_visible()


@pytest.mark.browser
def test_an_overloaded_gpu_is_marked_wherever_it_is_compared(page):
    go(page, "predict")
    field(page, "demand_unit").select_option("rate")
    field(page, "demand").fill("20")
    field(page, "gpu").fill("h100,b200")
    expect(page.get_by_role("region", name="Side by side")).to_contain_text("H100 SXM, 20 req/s: cannot keep up")
    saved = downloaded(page, page.get_by_role("button", name="Save “Side by side” as CSV")).decode("utf-8-sig")
    slow, fast = csv.DictReader(saved.splitlines())
    assert "cannot keep up" in slow["Load"] and float(slow["Output tokens/s"]) < float(fast["Output tokens/s"])
    page.get_by_label("Name of this configuration").fill("busy")
    press(page, "Save")
    expect(page.get_by_role("region", name="Comparison")).to_contain_text("20 req/s: cannot keep up")
