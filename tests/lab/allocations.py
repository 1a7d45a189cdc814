"""A callback that logs the first step's own bytes: at their peak, and when backward begins."""

import json

import torch


class Peak:
    def on_start(self, run):
        self.profile = torch.profiler.profile(profile_memory=True)
        self.profile.start()

    def on_step(self, run):
        self.profile.stop()
        trace = run.folder / "trace.json"
        self.profile.export_chrome_trace(str(trace))
        events = sorted(json.loads(trace.read_text())["traceEvents"], key=lambda e: e["ts"])
        backward = next(e["ts"] for e in events if e["name"].startswith("autograd::engine"))
        held = {e["ts"]: e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]"}
        kept = [size for time, size in held.items() if time < backward][-1]
        run.log({"peak": max(held.values()), "kept": kept})
