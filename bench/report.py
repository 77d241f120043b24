"""Turns the comparison's figures into Markdown tables and a chart."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape

from scenarios import UPDRAFT, Figures

LLAMA_CPP, IK_LLAMA_CPP = "llama.cpp", "ik_llama.cpp"
SERVERS = (UPDRAFT, LLAMA_CPP, IK_LLAMA_CPP)

# By the title of each case.
Results = Mapping[str, Figures]


@dataclass(frozen=True)
class Table:
    title: str
    compared: str | None  # the figure that every server has
    own: Mapping[str, str]  # Updraft's other figures, with their headings
    has_ratios: bool = True


TABLES = [
    Table(
        "Prefill of 512, tokens/s",
        "prefill",
        {"prefill share": "% of the limit"},
    ),
    Table(
        "Decode after it, tokens/s",
        "decode",
        {"decode share": "% of the best reading", "sustained share": "% of the sustained"},
    ),
    Table(
        "Limits",
        None,
        {"flops": "GOP/s", "bytes_per_second": "Best GB/s", "sustained_bytes_per_second": "Sustained GB/s"},
    ),
    Table("16 users, tokens/s in all", "users", {}),
    Table("Prefill of 8,000, tokens/s", "long prefill", {}),
    Table("Decode after 8,000, tokens/s", "long decode", {}),
    Table("Launch to first token, s", "start", {}, has_ratios=False),
    Table("Peak resident memory, MB", "memory", {}, has_ratios=False),
    Table(
        "Cost of a step over one token's",
        None,
        {f"verify {size}": f"{size} tokens" for size in (2, 4, 8, 16)},
    ),
    Table(
        "Updraft alone",
        None,
        {
            "cold": "First token after 2,016, ms",
            "cached": "With 2,000 cached",
            "crowd": "256 users, tokens/s",
            "overhead": "% in scheduling and HTTP",
            "idle": "Idle, ms/s",
        },
    ),
]


def summary(values: list[float]) -> str:
    median = statistics.median(values)
    digits = 0 if median >= 100 or not any(values) else 1 if median >= 10 else 2
    spread = f" ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(set(values)) > 1 else ""
    return f"{median:.{digits}f}{spread}"


def ratios(rates: Mapping[str, list[float]], peer: str) -> list[float]:
    return [ours / theirs for ours, theirs in zip(rates[UPDRAFT], rates[peer], strict=True)]


def cells(table: Table, figures: Figures) -> dict[str, str]:
    compared = figures.get(table.compared or "", {})
    row = {server: summary(compared[server]) for server in SERVERS if server in compared}
    for peer in SERVERS[1:]:
        if table.has_ratios and peer in compared:
            row[f"Times {peer}"] = summary(ratios(compared, peer))
    return row | {
        heading: summary(figures[key][UPDRAFT]) for key, heading in table.own.items() if key in figures
    }


def tables(results: Results) -> Iterator[str]:
    for table in TABLES:
        rows = {title: row for title, figures in results.items() if (row := cells(table, figures))}
        headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
        lines = [[table.title, *headings], ["---"] * (len(headings) + 1)]
        lines += [[title, *(row.get(heading, "") for heading in headings)] for title, row in rows.items()]
        if rows:
            yield "\n".join(f"| {' | '.join(line)} |" for line in lines)


PANELS = {"prefill": "Prefill of 512 tokens", "decode": "Decode, one user", "users": "16 users at once"}
LABELS_WIDTH, PANEL_WIDTH, LONGEST_BAR, BAR_PITCH, ROW_PITCH, TOP = 120, 250, 190, 13, 52, 62
STYLE = (
    "text{font:12px system-ui,sans-serif;fill:#1f2328}.small{font-size:10px}.bold{font-weight:600}"
    ".paper{fill:#fff}.s0{fill:#1a6fdb}.s1{fill:#b9c0c8}.s2{fill:#6e7781}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.paper{fill:#0d1117}"
    ".s0{fill:#4c9aff}.s1{fill:#484f58}.s2{fill:#8b949e}}"
)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def bar(x: float, y: float, length: float, server: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="11" class="s{SERVERS.index(server)}"/>'
    )


def bars(x: int, y: int, rates: Mapping[str, list[float]]) -> Iterator[str]:
    medians = {server: statistics.median(rates[server]) for server in SERVERS if server in rates}
    for place, (server, median) in enumerate(medians.items()):
        length, top = LONGEST_BAR * median / max(medians.values()), y + place * BAR_PITCH
        yield bar(x, top, length, server)
        yield text(x + length + 4, top + 9, f"{median:,.0f}", "small")


def chart(results: Results, caption: str) -> str:
    """The cases that have every panel's figure. Each group of bars has a scale of its own."""
    rows = {title: figures for title, figures in results.items() if PANELS.keys() <= figures.keys()}
    width, height = LABELS_WIDTH + len(PANELS) * PANEL_WIDTH, TOP + len(rows) * ROW_PITCH + 18
    shapes = [
        f'<rect width="{width}" height="{height}" class="paper"/>',
        text(8, height - 10, caption, "small"),
    ]
    for place, server in enumerate(SERVERS):
        x = LABELS_WIDTH + 110 * place
        shapes += [bar(x, 12, 11, server), text(x + 16, 22, server)]
    shapes += [text(8, TOP + row * ROW_PITCH + 23, title) for row, title in enumerate(rows)]
    for column, (figure, heading) in enumerate(PANELS.items()):
        x = LABELS_WIDTH + column * PANEL_WIDTH
        shapes.append(text(x, TOP - 12, heading, "bold"))
        for row, figures in enumerate(rows.values()):
            shapes += bars(x, TOP + row * ROW_PITCH, figures[figure])
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">'
    )
    return "\n".join(
        [opening, f"<title>{escape(caption)}</title>", f"<style>{STYLE}</style>", *shapes, "</svg>\n"]
    )
