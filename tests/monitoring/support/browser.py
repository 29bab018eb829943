"""Headless Chromium, through WebDriver."""

import base64
import json
import re

from harness import Process
from watching import direct, eventually, fetch, program

ARGUMENTS = [
    "--headless",
    "--no-sandbox",  # It cannot be had as root, or in most containers.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--disable-background-networking",
    # The page must do without the internet. One name stands for somebody else's site.
    "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,900",
]


class Browser:
    def __init__(self, folder):
        options = {
            "goog:chromeOptions": {"binary": program("chromium"), "args": ARGUMENTS},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        }
        home = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"], str(folder))
        self._driver = Process([program("chromedriver"), "--port=0"], direct() | home)
        try:
            port = re.search(r"port (\d+)", self._driver.wait_for_text("successfully"))[1]
            self._url = f"http://127.0.0.1:{port}/session"
            self._url += "/" + self._call("", capabilities={"alwaysMatch": options})["sessionId"]
        except BaseException:
            self._driver.close()
            raise

    def _call(self, path, method="POST", **body):
        code, text = fetch(self._url + path, method, body if method == "POST" else None)
        assert code == 200, text  # Also if the page has opened an alert.
        return json.loads(text)["value"]

    def _element(self, selector):
        found = self._call("/element", using="css selector", value=selector)
        return f"/element/{next(iter(found.values()))}"

    def open(self, url):
        self._call("/url", url=url)

    def evaluate(self, expression, *arguments):
        return self._call("/execute/sync", script=f"return {expression}", args=arguments)

    def texts(self, selector):
        """Those of the matching elements that can be seen."""
        found = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.evaluate(f"{found}.map(e => e.textContent)", selector)

    def await_text(self, selector, text):
        eventually(lambda: self.texts(selector), lambda seen: any(text in each for each in seen))

    def click(self, selector):
        self._call(self._element(selector) + "/click")

    def type(self, selector, text):
        self._call(self._element(selector) + "/value", text=text)

    def errors(self):
        """Those on the console since the last call."""
        return [entry["message"] for entry in self._call("/se/log", type="browser")]

    def devtools(self, command, **parameters):
        return self._call("/goog/cdp/execute", cmd=command, params=parameters)

    def prefer(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.devtools("Emulation.setEmulatedMedia", features=[feature])

    def screenshot(self):
        return base64.b64decode(self._call("/screenshot", "GET"))

    def close(self):
        try:
            self._call("", "DELETE")
        finally:
            self._driver.close()
