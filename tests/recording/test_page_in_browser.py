"""The page of a real run, in headless Chromium."""

import json
import os
import shutil

import pytest
import torch
from typer.testing import CliRunner

from surestep import DynamicLossScale, Recorder
from surestep.cli import app
from tests.support.steppers import INF, Point, descend

pytestmark = pytest.mark.slow

# torch allows no dot in the name of a parameter.
NAMES = ["</script>", "<!--<script>", "<img src=x>", "<b>x</b> &amp; %{x} $title"]
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1280,1200",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Each of the odd names is a culprit at update 11, and then has no gradient."""
    pytest.importorskip("plotly")
    path = tmp_path_factory.mktemp("page") / "<i>run.jsonl"
    model = Point(w=1, **dict.fromkeys(NAMES, 1))
    stepper = descend(model, clip_norm=1.0, loss_scale=DynamicLossScale(4))
    with Recorder(stepper, path, every=2) as recorder:
        for number in range(1, 21):
            if number == 11:
                stepper.step(model(1, **dict.fromkeys(NAMES, INF)))
            stepper.log(**{NAMES[3]: number, NAMES[2]: 7})
            stepper.step(model(2, loss=1 / number, **dict.fromkeys(NAMES, float(number < 11))))
            if number % 10 == 0:
                recorder.log(val_loss=2 / number)
    assert CliRunner().invoke(app, ["report", str(path)]).exit_code == 0
    return path.with_suffix(".html")


@pytest.fixture(scope="module")
def browser(page):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.implicitly_wait(60)
        browser.get(page.as_uri())
        find(browser, "body.drawn")
        yield browser


def find(browser, selector):
    return browser.find_element("css selector", selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def mouse(browser):
    from selenium.webdriver import ActionChains

    return ActionChains(browser, duration=20)


def until(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 30, 0.05).until(lambda _: condition())


def test_the_findings_stand_above_five_drawn_charts(browser):
    assert texts(browser, "h2") == ["Loss", "Gradient norm", NAMES[3], "Loss scale", "Layers"]
    assert texts(browser, "#loss .legendtext") == ["loss", "val_loss", "skipped"]
    assert texts(browser, "#gradient-norm .legendtext") == ["norm", "clip_norm", "skipped"]
    for chart in "loss", "gradient-norm", "metric-2", "loss-scale":
        assert find(browser, f"#{chart} .js-line").rect["width"] > 300
    assert find(browser, "#layers .hm image").rect["width"] > 600
    assert "The gradient is always clipped" in texts(browser, "#findings strong")
    assert find(browser, "#findings").rect["y"] < find(browser, "#loss").rect["y"]
    losses = browser.execute_script("return [...document.querySelector('#loss .chart')._fullData[0].y]")
    assert losses == pytest.approx((1 / torch.arange(1, 21)).tolist())


def test_odd_names_stay_text_everywhere(browser):
    assert texts(browser, "#layers .ytick text") == texts(browser, "td:first-child") == ["w", *NAMES]
    assert ", ".join(NAMES) in find(browser, "#findings").text
    assert texts(browser, "h1") == ["surestep report<i>run.jsonl"]
    assert texts(browser, "#left-out") == [f"Constant, so not drawn: {NAMES[2]} 7, learning rate 1."]
    browser.execute_script(
        "Plotly.Fx.hover(document.querySelector('#metric-2 .chart'), [{curveNumber: 0, pointNumber: 4}])"
    )
    assert until(browser, lambda: texts(browser, "#metric-2 .hovertext .line")) == [
        "update 5",
        f"{NAMES[3]} 5",
    ]
    assert texts(browser, "img, b, i") == []


def test_pointing_at_a_skip_names_its_culprits(browser):
    mouse(browser).move_to_element(
        find(browser, "#loss .subplot.xy2 .point, #loss .overplot .xy2 .point")
    ).perform()
    shown = until(browser, lambda: texts(browser, "#loss .hovertext .line"))
    assert shown == ["update 11: 1 skip", "a gradient was not finite", *NAMES]


def test_a_button_changes_the_heat_map_and_a_cell_tells_its_value(browser):
    buttons = browser.find_elements("css selector", "#layers .updatemenu-button")
    mouse(browser).click(next(button for button in buttons if button.text == "zero")).perform()
    until(browser, lambda: "100%" in texts(browser, "#layers .colorbar text"))
    mouse(browser).move_to_element_with_offset(find(browser, "#layers .nsewdrag"), 200, 0).perform()
    name, _, value = until(browser, lambda: texts(browser, "#layers .hovertext .line"))
    assert (name, value) == (NAMES[1], "zero: 100.0%")


def test_zooming_one_chart_zooms_all_and_a_double_click_goes_back(browser):
    def ranges():
        script = "return [...document.querySelectorAll('.chart')].map(chart => chart.layout.xaxis.range)"
        return set(map(tuple, browser.execute_script(script)))

    whole = {(0.5, 20.5)}
    assert ranges() == whole
    mouse(browser).click_and_hold(find(browser, "#loss .nsewdrag")).move_by_offset(100, 0).release().perform()
    until(browser, lambda: len(ranges()) == 1 and ranges() != whole)
    mouse(browser).double_click(find(browser, "#loss-scale .nsewdrag")).perform()
    until(browser, lambda: ranges() == whole)


def test_it_asks_for_nothing_but_itself_and_has_no_error(browser, page):
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in sent if each["documentURL"].startswith("file:")}
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}
    assert browser.get_log("browser") == []  # which would also tell of a request that its policy had blocked
