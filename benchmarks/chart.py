"""Draw reports of `optimum-gaudi benchmark --json FILE`.

Usage: python benchmarks/chart.py PICTURE.png REPORT.json...
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(picture: str, *reports: str) -> None:
    report = {key: value for name in reports for key, value in json.loads(Path(name).read_text()).items()}
    phases = [phase for phase in ("transcription", "training") if phase in report]
    sizes = [len(report[phase]["contenders"]) + 1 for phase in phases]
    figure = Figure((8, 1.2 + 0.3 * sum(sizes)), layout="constrained")
    for axes, phase in zip(figure.subplots(len(phases), height_ratios=sizes, squeeze=False)[:, 0], phases, strict=True):
        for row in sorted(report[phase]["contenders"], key=lambda row: row["audio_seconds_per_second"]):
            speed, low, high = row["audio_seconds_per_second"], min(row["rounds"]), max(row["rounds"])
            colour = "#1f6fb5" if row["name"].startswith("optimum_gaudi") else "#b8bec5"
            bar = axes.barh(row["name"], speed, xerr=[[speed - low], [high - speed]], color=colour)
            axes.bar_label(bar, fmt="%.1f", padding=3)
        axes.set_title(phase.capitalize(), loc="left")
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Audio seconds per second: median and range. {report['machine']['device']}", size="medium")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
