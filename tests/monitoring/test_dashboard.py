"""The page, in headless Chromium."""

import math
import sys

import pytest

from browser import Browser
from crowd import spares
from harness import BINARY, Process
from watching import await_commit, direct, eventually, fetch, run

SCRIPT = "<script>alert(1)</script>"
IMAGE = "<img src=x onerror=alert(2)>"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def page(chromium, site):
    chromium.errors()
    yield chromium
    chromium.open("about:blank")


def roles(page, row):
    """Those drawn in a row of the timeline, oldest first."""
    bars = f"document.querySelectorAll('#rows .row:nth-child({row}) .track i')"
    return page.evaluate(f"[...{bars}].map(bar => bar.dataset.role)")


def test_a_killed_replica_leaves_and_heals_and_one_is_drained(site, lighthouse, page):
    options = {"job": IMAGE}
    script, b = site.train(lighthouse, [SCRIPT, "b"], **options)
    page.open(lighthouse.url)
    eventually(lambda: page.texts("#rows .role"), ["contributing", "contributing"].__eq__)
    assert page.texts("#rows .name") == [SCRIPT, "b"]
    assert page.texts("#charts h2") == ["Step time", "loss"]
    assert len(page.texts("#charts path.mean")) == 2

    b.kill()
    page.await_text("#rows .row:nth-child(2) .role", "lost")
    page.await_text("#steps .abort", "1 aborted")
    page.await_text("#steps .commit", "committed")
    page.await_text("#events td", "b/0 died")
    b = site.start(lighthouse, "b", **options)
    seen = eventually(lambda: roles(page, 2), lambda seen: seen[-2:] == ["healing", "contributing"])
    assert "lost" in seen
    page.await_text("#events td", f"from {SCRIPT} at 127.0.0.1")

    site.pause(script, "computing")
    page.await_text("#cause", f"{SCRIPT}/0 has not reached collective 3")
    assert page.texts(".blamed .name") == [SCRIPT]
    script.resume()
    page.click("#rows .row:nth-child(1) .drain")
    page.await_text("#question", f"Drain {SCRIPT}?")
    page.click("#confirm")
    script.wait_for("left", outcome="drained")
    page.await_text("#rows .row:nth-child(1) .role", "left")
    await_commit(b)

    assert page.evaluate("document.querySelectorAll('body script, img').length") == 0
    assert page.errors() == []
    colours = set()
    for scheme in "dark", "light":
        page.prefer(scheme)
        style = "getComputedStyle(document.body)"
        colours |= set(page.evaluate(f"[{style}.color, {style}.backgroundColor]"))
    assert len(colours) == 4


def test_a_rolling_joiner_shows_its_progress_and_becomes_a_hot_spare(site, lighthouse, page):
    options = {"size": 1 << 20, "heal": "rolling", "spares": "hot", "max_replicas": 2}
    site.train(lighthouse, "ab", **options)
    joiner = site.start(lighthouse, IMAGE, "pause computing", **options)
    joiner.wait_for("paused")
    text = lighthouse.await_status(r"^<img.* healing, rolling .* \d+% of 4\.19 MB")
    assert "quorum of 2 (at least 1), 1 rolling in" in text
    page.open(lighthouse.url)
    page.await_text("#heals li", f"{IMAGE}is rolling in: ")
    page.await_text("#heals li", "% of 4.19 MB")
    assert page.texts("#rows .role") == ["rolling in", "contributing", "contributing"]

    joiner.resume()
    heal = lighthouse.await_event("heal", replica=IMAGE)["heal"]
    assert heal["rolled"]
    assert sorted(heal["donors"]) == ["a", "b"]
    assert 4 << 20 <= int(heal["total_bytes"]) < (4 << 20) + 1000
    assert int(heal["bytes"]) >= 4 << 20
    page.await_text("#events td", " of 4.19 MB in ")
    page.await_text("#rows .role", "hot spare")
    page.await_text("#figures dd", "2 needs 1, 1 hot spare")
    assert page.texts("#heals li") == []
    assert page.evaluate("document.querySelectorAll('img').length") == 0
    assert page.errors() == []


def test_a_heal_that_moved_parts_twice_is_not_shown_as_a_share_of_the_state(site, lighthouse, page):
    site.train(lighthouse, "ab", size=1 << 20)
    page.open(lighthouse.url)
    page.await_text("#events td", "4.19 MB of 4.19 MB in ")
    # Whether a real heal repeats a part depends on timing, so the page gets a changed count.
    page.evaluate("""void (window.fetch = (real => async (...request) => {
        const text = await (await real(...request)).text();
        return new Response(text.replace(/"bytes": *"?\\d+"?/g, '"bytes":"6000000"'));
    })(window.fetch))""")
    page.await_text("#events td", "6 MB for a state of 4.19 MB in ")


def test_tokens_on_the_page(site, page):
    key = site.write("key", "k" * 32)
    lighthouse = site.lighthouse(
        "--token-key-file", key, "--operator-token-file", site.write("operator", "o" * 32)
    )
    token = run(BINARY, "token", "--token-key-file", key, "--job", "llm").strip()
    (a,) = site.train(lighthouse, "a", token=token)
    page.open(lighthouse.url)
    page.await_text("#notice", "needs a job's")
    page.click("#set-token")
    page.type("#token", token)
    page.click("#confirm")
    page.await_text("#state", "Training")

    page.click("#rows .evict")
    page.click("#confirm")
    page.await_text("#outcome", "needs the operator token")
    await_commit(a)
    page.click("#rows .evict")
    page.type("#token", "o" * 32)
    page.click("#confirm")
    a.wait_for_text("evicted by an operator")
    lighthouse.kill()
    page.await_text("#notice", "does not answer")


def test_another_site_can_neither_read_nor_evict(site, lighthouse, page):
    (a,) = site.train(lighthouse, "a")
    page.open(lighthouse.url.replace("127.0.0.1", "other.test"))
    page.await_text("body", "--http-host")

    command = [sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.1", "-d", site.folder, "0"]
    other = site.keep(Process(command, direct()))
    page.open(other.wait_for_text("Serving").split("(")[1].split(")")[0])
    attempts = """Promise.allSettled(["cors", "no-cors"].map(mode => fetch(arguments[0], {
        mode, method: "POST", headers: {"Content-Type": "application/json"},
        body: '{"job": "llm", "replica": "a"}'}))).then(all => all.length)"""
    assert page.evaluate(attempts, lighthouse.url + "api/evict") == 2
    await_commit(a)
    assert not a.events("aborted")


def test_a_thousand_replicas(site, lighthouse, page):
    site.train(lighthouse, ["y", "z"], max_replicas=2)
    victim = site.start(lighthouse, "zz", max_replicas=2)
    with spares(lighthouse.address, 1000, max_replicas=2):
        page.open(lighthouse.url)
        page.await_text("#legend li", "spare1001")
        page.await_text("#events td", "was healed")  # Before all those joins.
        victim.kill()
        page.await_text("#rows .row:first-child", "zz")
        assert len(page.texts("#rows .row")) == 40
        page.click("#more")
        assert len(page.texts("#rows .row")) == 200
        page.type("#filter", "r987")
        eventually(lambda: page.texts("#rows .name"), ["r987"].__eq__)
        assert page.errors() == []


def test_lightship_run_prints_the_address(site):
    launcher = site.keep(
        Process([BINARY, "run", "--replicas", "1", "--", "sleep", "600"], direct())
    )
    code, text = fetch(launcher.wait_for_text("the dashboard is at").split()[-1])
    assert code == 200
    assert "<title>Lightship" in text


def test_a_slow_replica_is_marked(site, lighthouse, page):
    site.start(lighthouse, "a", min_replicas=2)
    site.start(lighthouse, IMAGE, step_time=0.15, min_replicas=2)
    page.open(lighthouse.url)
    page.await_text("#slow", f"{IMAGE} is slow, and the others wait for")
    page.await_text(".slow .detail", "times slower")
    assert page.texts(".slow .name") == [IMAGE]
    assert page.errors() == []


def show(page, name, means, now, *, seconds=0.1, window=60, ages=None):
    """Has the page get this history of one metric, for a job that is ten seconds old."""
    ages = ages or range(len(means), 0, -1)
    buckets = [[age, 1, 0, seconds, seconds, mean] for age, mean in zip(ages, means, strict=True)]
    timeline = {"window": window, "width": window / 240, "names": [name], "buckets": buckets}
    replace = """((timeline, job) => {
        window.realFetch ??= window.fetch.bind(window);
        window.fetch = async (...request) => {
            const view = await (await realFetch(...request)).json();
            Object.assign(view.job, job);
            Object.assign(view.timeline, timeline, {rows: [["a", [[10, "contributing"]]]]});
            return Response.json(view);
        };
        window.onhashchange();
    })(...arguments)"""
    page.evaluate(replace, timeline, {"metrics": {name: now}, "step_seconds": seconds})
    eventually(lambda: page.texts("#charts h2"), ["Step time", name].__eq__)


def axis(page, chart):
    """The numbers on a chart's grid lines, from the bottom. Times are in seconds."""
    units = {"": 1, "ms": 0.001, "s": 1, "min": 60, "h": 3600}
    labels = page.texts(f"#charts section:nth-child({chart}) .grid + text")
    return [float(number) * units[unit] for number, _, unit in (s.partition(" ") for s in labels)]


def test_the_axes_cover_all_that_a_chart_shows(site, lighthouse, page):
    site.train(lighthouse, "a")
    page.open(lighthouse.url)
    for name, (means, now, seconds) in {
        "below every mean": ([2.47, 0.5, 0.298], 0.2796, 0.2074),
        "above every mean": ([0.3, 0.29], 7, 0.9996),
        "rounded inwards": ([1.234, 0.9996], 0.9996, 200),
        "narrow": ([1000.1, 1000.4], 1000.2, 7300),
        "negative": ([-3.004, -1], -1, 0.00002),
        "constant": ([5, 5], 5, 1),
        "zero": ([0, 0], 0, 1),
        "huge": ([-1e308, 1e308], 1e308, 1),
        "tiny": ([1.004e-9, 3.004e-9], 2e-9, 1),
        "not a number": ([1, None, 2], "NaN", 1),
    }.items():
        show(page, name, means, now, seconds=seconds)
        stated = float(page.texts("#charts .heading span")[1].removeprefix("now "))
        values = [v for v in (*means, stated) if v is not None and math.isfinite(v)]
        for ticks, shown in (axis(page, 1), [0, seconds]), (axis(page, 2), values):
            assert ticks[0] <= min(shown) and max(shown) <= ticks[-1], name
            assert ticks == sorted(set(ticks)), name
    assert page.errors() == []


def test_a_bucket_that_began_before_the_job_is_drawn(site, lighthouse, page):
    site.train(lighthouse, "a")
    page.open(lighthouse.url)
    show(page, "young", [0.5], 0.5, window=6 * 3600, ages=[80])
    inside = """[...document.querySelectorAll('#charts path.mean, #steps .commit')].map(mark => {
        const {x, width} = mark.getBBox();
        return x >= 0 && x + width <= mark.ownerSVGElement.clientWidth;
    })"""
    assert page.evaluate(inside) == [True] * 3
