"""The split as an SVG: a bar for each stage, as long as its time, with a box for each layer."""

from html import escape
from typing import Any

LABELS, BARS, FIGURES, ROW = 190, 480, 230, 26  # in pixels
COLOURS = ("#0072b2", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#d55e00")


def _text(x: float, row: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{(row + 0.65) * ROW:.1f}">{escape(text)}</text>'


def _box(x: float, row: int, width: float, colour: str, title: str) -> str:
    place = f'x="{x:.1f}" y="{row * ROW + 3}" width="{width:.1f}" height="{ROW - 6}"'
    return f'<rect {place} fill="{colour}" stroke="white" stroke-width="0.5"><title>{escape(title)}</title></rect>'


def draw(record: dict[str, Any]) -> str:
    """From what `Planner.describe` gives."""
    stages, devices, layers = record["stages"], record["devices"], record["layers"]
    scale = BARS / record["slowest_stage_seconds"]
    colours = {kind: COLOURS[at % len(COLOURS)] for at, kind in enumerate(layers)}
    unproven = " (unproven)" if record["allocation"] == "optimal" and not record["proven_optimal"] else ""
    title = f"{record['allocation']}{unproven}: a step should take {record['predicted_step_seconds']:.3g} s."
    parts = [_text(10, 0, f"{title} The dashed line is the lower bound for the slowest stage.")]
    for row, stage in enumerate(stages, start=1):
        device, x = devices[stage["rank"]], float(LABELS)
        parts.append(_text(10, row, f"stage {row - 1}: device {device['name']}"))
        for name in stage["layers"]:
            kind = name if name in layers else name.rpartition(" ")[0]
            width = layers[kind]["work"] * device["block_seconds"] * scale
            parts.append(_box(x, row, width, colours[kind], name))
            x += width
        memory = f"{stage['memory_mib']:,.1f} of {device['memory_mib']:,.0f} MiB"
        parts.append(_text(LABELS + BARS + 10, row, f"{stage['seconds'] * 1000:.1f} ms, {memory}"))
    bound, row = LABELS + record["lower_bound_seconds"] * scale, len(stages) + 1
    parts.append(f'<path d="M{bound:.1f} {ROW}V{row * ROW}" stroke="black" stroke-dasharray="4"/>')
    for rank in sorted(set(range(len(devices))) - {stage["rank"] for stage in stages}):
        parts.append(_text(10, row, f"idle: device {devices[rank]['name']}"))
        row += 1
    for at, (kind, colour) in enumerate(colours.items()):
        parts += [_box(10 + 140 * at, row, 14, colour, kind), _text(30 + 140 * at, row, kind)]
    size = f'width="{LABELS + BARS + FIGURES}" height="{(row + 1) * ROW + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])
