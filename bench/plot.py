"""Draws docs/performance.svg from the first table of docs/performance.md."""

import itertools
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"

# In pixels.
LEFT, WIDTH, RIGHT, TOP, ROW, BOTTOM = 380, 480, 70, 64, 42, 46
STYLE = (
    "text{font:12px sans-serif;fill:#333}.grid{stroke:#e4e4e4}.Sapwood{fill:#1d6f42}"
    ".PyTorch{fill:#b5b5b5}.Floor{fill:#c9721b}.Target{fill:#111}.inside{fill:white}"
)
GOALS = ("Floor", "Target")

Row = dict[str, str]


def read_table(page: str) -> list[Row]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(names, row, strict=True)) for row in rows]


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} class="{style}">{escape(words)}</text>'


def box(style: str, x: float, y: float, width: float, height: float) -> str:
    return f'<rect class="{style}" x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"/>'


def draw_row(row: Row, top: int) -> list[str]:
    def length(column: str) -> float:
        return WIDTH * float(row[column].replace(",", "")) / float(row["Limit"].replace(",", ""))

    shapes = [
        text(LEFT - 10, top + 13, row["Shape and workload"], "end"),
        box("Sapwood", LEFT, top, length("Tokens/s"), 18),
        text(LEFT + 6, top + 13, row["Tokens/s"], style="inside"),
        text(LEFT + WIDTH + 8, top + 13, row["Limit"]),
    ]
    if row["PyTorch"]:
        shapes.append(box("PyTorch", LEFT, top + 20, length("PyTorch"), 7))
    return shapes + [box(goal, LEFT + length(goal) - 1.5, top - 4, 3, 26) for goal in GOALS]


def draw(rows: list[Row]) -> str:
    width, end = LEFT + WIDTH + RIGHT, TOP + ROW * len(rows)
    shapes = [text(LEFT + WIDTH + 8, TOP - 14, "Limit")]
    for index, name in enumerate(("Sapwood", "PyTorch", *GOALS)):
        left = LEFT + 110 * index
        shapes += [box(name, left + 9 * (name in GOALS), 16, 3 if name in GOALS else 12, 12)]
        shapes += [text(left + 18, 26, name)]
    for percent in range(0, 101, 20):
        x = LEFT + WIDTH * percent / 100
        shapes.append(f'<path class="grid" d="M{x:.1f} {TOP - 12}V{end}"/>')
        shapes.append(text(x, end + 15, f"{percent}%", "middle"))
    shapes.append(text(LEFT + WIDTH / 2, end + 35, "Tokens/s, as a share of the limit", "middle"))
    for index, row in enumerate(rows):
        shapes += draw_row(row, TOP + ROW * index)
    size = f'viewBox="0 0 {width} {end + BOTTOM}" width="{width}" height="{end + BOTTOM}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n<style>{STYLE}</style>'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, paper, *shapes, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(read_table(PAGE.read_text())))
