"""Write and read result files. Run as a script, it refreshes the docs' tables from them."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launch import BENCHMARKS, ROOT

Row = dict[str, Any]
DOCS = [ROOT / "README.md", BENCHMARKS / "README.md"]


def write_csv(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]) if rows else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path: Path) -> list[Row]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def make_interval_cells(name: str, estimate: Iterable[float]) -> Row:
    """Return the columns NAME, NAME low and NAME high. Those past `estimate` are empty."""
    columns = [name, f"{name} low", f"{name} high"]
    return dict.fromkeys(columns, "") | {key: f"{x:.6g}" for key, x in zip(columns, estimate)}


def merge_interval_cells(row: Row) -> Row:
    """Show each estimate and its interval in one cell, with four significant digits."""
    merged = dict(row)
    for name in row:
        if f"{name} low" in row and f"{name} high" in row:
            cells = row[name], merged.pop(f"{name} low"), merged.pop(f"{name} high")
            value, low, high = (x and f"{float(f'{float(x):.4g}'):g}" for x in cells)
            merged[name] = f"{value} [{low}, {high}]" if low else value or "-"
    return merged


def escape_markdown(cell: object) -> str:
    return re.sub(r"[\\|$*`<~]|\b_|_\b", r"\\\g<0>", " ".join(str(cell).split()))


def format_markdown(rows: list[Row]) -> str:
    rows = [merge_interval_cells(row) for row in rows]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(escape_markdown, line))} |\n" for line in lines)


def publish_table(path: Path, rows: list[Row]) -> None:
    write_csv(path, rows)
    print(format_markdown(rows))


def refresh_tables(doc: Path) -> str:
    """Return the text of `doc`, with the table under each `<!-- table: GLOB ... -->` rebuilt."""

    def format_table(match: re.Match[str]) -> str:
        paths = [path for each in match[2].split() for path in sorted(doc.parent.glob(each))]
        return match[1] + format_markdown([row for path in paths for row in read_csv(path)])

    text = doc.read_text(encoding="utf-8")
    return re.sub(r"(<!-- table: (.+) -->\n)(\|.*\n)*", format_table, text)


if __name__ == "__main__":
    for doc in DOCS:
        doc.write_text(refresh_tables(doc), encoding="utf-8")
