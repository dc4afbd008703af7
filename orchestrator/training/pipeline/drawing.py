"""Draws a pipeline's plan as an SVG picture, with a bar for each stage whose length is the stage's time."""

from html import escape

from orchestrator.training.pipeline.plan_record import PlanRecord, StageRecord

# The picture has three columns: the stages' labels, their bars and their figures. All sizes are in pixels.
LABELS_WIDTH = 190
BARS_WIDTH = 480
FIGURES_WIDTH = 230
ROW_HEIGHT = 26
MARGIN = 10
LEGEND_ENTRY_WIDTH = 140
SWATCH_WIDTH = 14
COLOURS = ("#0072b2", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#d55e00")


def draw(plan: PlanRecord) -> str:
    """Return the picture's SVG source: a title, a row for each stage and for each idle device, and a legend."""
    pixels_per_second = BARS_WIDTH / plan["slowest_stage_seconds"]
    colours = {kind: COLOURS[index % len(COLOURS)] for index, kind in enumerate(plan["layers"])}
    elements = [_text(MARGIN, 0, _title(plan))]
    for row, stage in enumerate(plan["stages"], start=1):
        elements += _stage_row(plan, stage, row, pixels_per_second, colours)

    row = len(plan["stages"]) + 1
    lower_bound = LABELS_WIDTH + plan["lower_bound_seconds"] * pixels_per_second
    elements.append(
        f'<path d="M{lower_bound:.1f} {ROW_HEIGHT}V{row * ROW_HEIGHT}" stroke="black" stroke-dasharray="4"/>'
    )
    busy_ranks = {stage["rank"] for stage in plan["stages"]}
    for rank, device in enumerate(plan["devices"]):
        if rank not in busy_ranks:
            elements.append(_text(MARGIN, row, f"idle: device {device['name']}"))
            row += 1
    elements += _legend(row, colours)

    size = f'width="{LABELS_WIDTH + BARS_WIDTH + FIGURES_WIDTH}" height="{(row + 1) * ROW_HEIGHT + 4}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *elements, "</svg>"])


def _title(plan: PlanRecord) -> str:
    allocation = plan["allocation"]
    if allocation == "optimal" and not plan["proven_optimal"]:
        allocation += " (unproven)"
    return (
        f"{allocation}: a step should take {plan['predicted_step_seconds']:.3g} s. "
        "The dashed line is the lower bound for the slowest stage."
    )


def _stage_row(
    plan: PlanRecord, stage: StageRecord, row: int, pixels_per_second: float, colours: dict[str, str]
) -> list[str]:
    """Return the SVG elements of a stage's row: its label, a box for each of its layers, and its time and memory."""
    device = plan["devices"][stage["rank"]]
    elements = [_text(MARGIN, row, f"stage {row - 1}: device {device['name']}")]
    left = float(LABELS_WIDTH)
    for name in stage["layers"]:
        kind = name if name in plan["layers"] else name.rpartition(" ")[0]  # a block's layers end in its number
        width = plan["layers"][kind]["work"] * device["block_seconds"] * pixels_per_second
        elements.append(_box(left, row, width, colours[kind], name))
        left += width
    figures = f"{stage['seconds'] * 1000:.1f} ms, {stage['memory_mib']:,.1f} of {device['memory_mib']:,.0f} MiB"
    elements.append(_text(LABELS_WIDTH + BARS_WIDTH + MARGIN, row, figures))
    return elements


def _legend(row: int, colours: dict[str, str]) -> list[str]:
    """Return the SVG elements of a row that names each colour's kind of layer."""
    elements: list[str] = []
    for index, (kind, colour) in enumerate(colours.items()):
        left = MARGIN + index * LEGEND_ENTRY_WIDTH
        elements.append(_box(left, row, SWATCH_WIDTH, colour, kind))
        elements.append(_text(left + SWATCH_WIDTH + 6, row, kind))
    return elements


def _text(left: float, row: int, text: str) -> str:
    baseline = (row + 0.65) * ROW_HEIGHT
    return f'<text x="{left:.1f}" y="{baseline:.1f}">{escape(text)}</text>'


def _box(left: float, row: int, width: float, colour: str, tooltip: str) -> str:
    geometry = f'x="{left:.1f}" y="{row * ROW_HEIGHT + 3}" width="{width:.1f}" height="{ROW_HEIGHT - 6}"'
    return f'<rect {geometry} fill="{colour}" stroke="white" stroke-width="0.5"><title>{escape(tooltip)}</title></rect>'
