"""The pages in a real browser, driven over its debugging pipe."""

import json
import os
import select
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--remote-debugging-pipe",
]
PATIENCE = 120  # Seconds
PROBLEMS = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


class Browser:
    def __init__(self, process):
        self.process, self.events, self.unread, self.session = process, [], b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium hangs"
            more = os.read(self.process.stdout.fileno(), 2**20)
            assert more, "Chromium quit"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (reply := self.receive()):
            pass
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, path, width=1280):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def requests(self):
        urls = [each["request"]["url"] for each in self.seen("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    def column(self, title, click=False):
        """The visible cells under a heading of the quality table."""
        return self.run(f"""{{
            const head = [...quality.tHead.rows[0].cells].find(c => c.textContent == "{title}");
            if ({int(click)}) head.querySelector("button").click();
            [...quality.tBodies[0].rows].filter(row => row.offsetHeight)
                .map(row => row.cells[head.cellIndex].textContent);
        }}""")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    flags = [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.mark.parametrize("page", ["group_main.html", "sub-*1.html"])
@pytest.mark.parametrize("study", ["demo", "odd", "identified"])
def test_a_page_works_alone_and_fits_the_screen(browser, request, tmp_path, study, page):
    path = tmp_path / "alone.html"
    shutil.copy(min(request.getfixturevalue(study).glob(page)), path)
    for width in (1280, 360):
        browser.open(path, width)
        browser.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert browser.run("document.documentElement.scrollWidth <= innerWidth")
        assert browser.run("[...document.images].filter(each => each.naturalWidth).length") >= 3
        assert browser.run("[...document.images].every(each => each.naturalWidth)")
        assert browser.run("document.querySelectorAll('nav a.here').length") == 1
        assert browser.seen(*PROBLEMS) == []
        assert browser.requests() == [path.as_uri()]


def test_the_checks_above_notice_an_error_and_a_request(browser, tmp_path):
    (path := tmp_path / "bad.html").write_text("<img src=other.png><script>nothing()</script>")
    browser.open(path)
    assert browser.seen("Runtime.exceptionThrown")
    assert (tmp_path / "other.png").as_uri() in browser.requests()


def test_a_table_sorts_both_ways_with_missing_values_last_and_filters(browser, demo):
    browser.open(demo / "group_main.html")
    *known, missing = browser.column("Mean FD (mm)")
    ascending = sorted(known, key=float)
    assert missing == "n/a" and known != ascending
    assert browser.column("Mean FD (mm)", click=True) == [*ascending, missing]
    assert browser.column("Mean FD (mm)", click=True) == [*ascending[::-1], missing]
    assert browser.column("Group", click=True) == ["control"] * 10 + ["patient"] * 11
    browser.run("""{
        const input = quality.parentElement.previousElementSibling;
        input.value = "SUB-07";
        input.dispatchEvent(new Event("input"));
    }""")
    assert browser.column("Participant") == ["sub-07"]


def test_pointing_at_a_matrix_names_its_row_and_column(browser, odd):
    browser.open(odd / "sub-01.html")
    title = browser.run("""{
        const plot = document.querySelector(".square"), box = plot.getBoundingClientRect();
        const at = {clientX: box.x + box.width * 3.5 / 8, clientY: box.y + box.height * 1.5 / 8};
        plot.dispatchEvent(new PointerEvent("pointermove", at));
        plot.title;
    }""")
    assert title == "row 007\ncolumn </script>"
