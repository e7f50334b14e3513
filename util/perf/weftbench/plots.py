"""Draws curves over message size as SVG, with gnuplot."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from .page import size_name
from .process import output_of

Curve = Mapping[int, tuple[float, float, float]]  # By size: the least, the median and the most.

_COLOURS = ("#0072b2", "#d55e00", "#e69f00", "#666666")  # Distinct without colour vision too.


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def draw(path: Path, title: str, unit: str, curves: Mapping[str, Curve]) -> None:
    tics = ", ".join(f"{_quoted(size_name(1 << power))} {1 << power}" for power in range(0, 24, 4))
    script = [
        "set terminal svg size 760,420 font 'sans-serif,13' noenhanced background 'white'",
        f"set title {_quoted(title)}; set ylabel {_quoted(unit)}; set xlabel 'message size'",
        f"set logscale xy; set xtics ({tics}); set autoscale xfix",
        "set grid; set key top left reverse Left",
    ]
    layers = []
    for index, ((name, curve), colour) in enumerate(zip(curves.items(), _COLOURS)):
        points = (f"{size} {' '.join(map(str, spread))}" for size, spread in curve.items() if size)
        script += [f"$curve{index} << END", *points, "END"]
        style = f"linecolor '{colour}'"
        layers += [
            f"$curve{index} using 1:2:4 with filledcurves {style} fs transparent solid 0.2 notitle",
            f"$curve{index} using 1:3 with lines {style} linewidth 2 title {_quoted(name)}",
        ]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*script, "plot " + ", ".join(layers), sep="\n", file=file, flush=True)
        image = output_of(("gnuplot", file.name))
    path.parent.mkdir(exist_ok=True)
    path.write_text(image)
