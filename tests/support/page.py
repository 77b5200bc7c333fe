"""Asks a running `relay ui` what its page would."""

import json
import subprocess
import urllib.request


class Page:
    def __init__(self, world):
        self.log_path = world.root / "ui.log"
        with self.log_path.open("wb") as log:
            self.process = world.spawn("ui", "--no-open", stdout=subprocess.PIPE, stderr=log, text=True)
        self._url = self.process.stdout.readline().strip().replace("/?", "/api/sessions?limit=100&")

    def sessions(self):
        with urllib.request.urlopen(self._url, timeout=60) as response:
            return json.load(response)["sessions"]

    def calls(self):
        return {row["id"]: row["model_calls"] for row in self.sessions()}
