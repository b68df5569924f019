"""A real browser, driven over its debugging pipe."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--remote-debugging-pipe",
    "--disable-features=BackForwardCache",  # Which would restore a page without its help
]
PATIENCE = 120  # Seconds
PROBLEMS = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")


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
        self.wait_for("Page.loadEventFired")

    def go(self, script):
        """Run a script that leads to another page."""
        self.events.clear()
        self.run(script)
        self.wait_for("Page.loadEventFired")

    def wait_for(self, method, **wanted):
        while not any(wanted.items() <= each.items() for each in self.seen(method)):
            self.receive()

    def run(self, script):
        options = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        reply = self.call("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def press(self, *keys):
        """Real key strokes, as a keyboard sends them."""
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=text)

    def requests(self):
        urls = [each["request"]["url"] for each in self.seen("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    def type(self, words):
        """Into the quality table's filter. Returns what it then says."""
        return self.run(f"""{{
            const box = quality.closest(".table"), input = box.querySelector("input");
            input.value = {json.dumps(words)};
            input.dispatchEvent(new Event("input"));
            box.querySelector("output").value;
        }}""")

    def column(self, title, click=False, table="quality"):
        """The visible cells under a heading."""
        return self.run(f"""{{
            const head = [...{table}.tHead.rows[0].cells].find(c => c.textContent == "{title}");
            if ({int(click)}) head.querySelector("button").click();
            [...{table}.tBodies[0].rows].filter(row => row.offsetHeight)
                .map(row => row.cells[head.cellIndex].textContent);
        }}""")


@contextmanager
def chromium(profile):
    flags = [*FLAGS, f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
