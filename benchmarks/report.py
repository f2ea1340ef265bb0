"""Turns saved results into tables and a chart. Several runs of a row give its median and range.

`python -m benchmarks.report A B C --chart docs/benchmarks.png` prints the tables of the docs.
"""

import argparse
import json
import pathlib
import statistics

SECTIONS = {
    "loop": "Compiled loops, per iteration",
    "python": "From Python, per call",
    "compile": "Compile time",
    "training": "Training",
    "disk": "Disk and checkpoints",
    "packed": "Compressed and writable leaves",
    "robot": "Action chunks, goals and robot data",
    "writers": "Writers, Ray and the recorder",
    "launches": "Compiled for an H100, per iteration: counts, not times",
}
_PEERS = (
    "Flashbax",
    "Brax",
    "TorchRL",
    "cpprb",
    "NumPy",
    "a NumPy",
    "`numpy",
    "Orbax",
    "plain",
    "LeRobot",
    "one epoch of LeRobot",
)
"""The chart shows a row if its peer's name starts with one of these.

That leaves out the rows that compare jaxbuf with itself or with a fixed bound.
"""


def read(paths: list[pathlib.Path]) -> list[dict]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"


def _ratio(row: dict) -> float:
    return row["theirs"] / row["ours"]


def _costs(row: dict) -> tuple[str, ...]:
    """jaxbuf's and the peer's, in the row's unit."""
    if row["unit"] == "launches":
        return str(row["ours"]), str(row["theirs"])
    rate = row["unit"] == "steps/s"
    return tuple(_number(1e6 / x if rate else x) for x in (row["ours"], row["theirs"]))


def _missed(row: dict) -> bool:
    return row["target"] is not None and _ratio(row) < row["target"]


def summary(row: dict) -> str:
    ours, theirs = _costs(row)
    costs = f"{ours} {row['unit']}, {row['peer']} {theirs}"
    limit = f", limit {_number(row['limit'])}" if row["limit"] else ""
    if row.get("waits") is not None:
        costs += f", waits for the host {row['waits']}"
    return f"{row['work']}: {costs}{limit}: {_number(_ratio(row))}x{' (missed)' * _missed(row)}"


def _by_row(results: list[dict], section: str) -> list[dict[str, dict]]:
    """Each row of a section, by JAX version."""
    runs: dict[tuple[str, int], dict[str, list[dict]]] = {}
    for result in results:
        if result["case"].startswith(f"{section}/"):
            for number, row in enumerate(result["rows"]):
                by_version = runs.setdefault((result["case"], number), {})
                by_version.setdefault(result["jax"], []).append(row)
    return [{version: _median(x) for version, x in row.items()} for row in runs.values()]


def _median(runs: list[dict]) -> dict:
    """The run with the median ratio, or the lower of two, and the ratios of all runs."""
    ratios = [_ratio(run) for run in runs]
    return runs[ratios.index(statistics.median_low(ratios))] | {"ratios": ratios}


def tables(results: list[dict]) -> str:
    machines = sorted({x["machine"] for x in results if not x["case"].startswith("launches/")})
    lines = [f"Measured on {' and '.join(machines)}." if machines else "Nothing was timed."]
    for section, title in SECTIONS.items():
        if rows := _by_row(results, section):
            versions = list(dict.fromkeys(version for row in rows for version in row))
            lines += ["", f"### {title}", "", *_table([_columns(row, versions) for row in rows])]
            if tried := [_settings(row) for row in rows if next(iter(row.values()))["settings"]]:
                lines += ["", "The peer with each storage, in µs:", "", *_table(tried)]
    return "\n".join(lines)


def _table(rows: list[dict[str, str]]) -> list[str]:
    """Markdown, without the columns that are empty."""
    header = list(dict.fromkeys(x for row in rows for x in row if any(y.get(x) for y in rows)))
    lines = [header, ["---"] * len(header), *([row.get(x, "") for x in header] for row in rows)]
    return [f"| {' | '.join(line)} |" for line in lines]


def _columns(row: dict[str, dict], versions: list[str]) -> dict[str, str]:
    first, peers = next(iter(row.values())), {x["peer"] for x in row.values()}
    return {
        "Work": first["work"],
        "Peer": first["peer"] if len(peers) == 1 else first["peer"].split(",")[0],
        "Unit": first["unit"].replace("us", "µs"),
        "Limit": _range([x["limit"] for x in row.values() if x["limit"]]),
        **{f"JAX {x}": _cell(row[x]) if x in row else "" for x in versions},
        "Waits for the host": " / ".join(
            str(x["waits"]) for x in row.values() if x.get("waits") is not None
        ),
        "Target": f"{first['target']:.3g}x" if first["target"] else "",
    }


def _settings(row: dict[str, dict]) -> dict[str, str]:
    first = next(iter(row.values()))
    costs = {
        name: _range([x["settings"][name] for x in row.values()]) for name in first["settings"]
    }
    return {"Work": first["work"], **costs}


def _range(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(_number, (min(values), max(values))))) if values else ""


def _cell(row: dict) -> str:
    ratio = f"{_number(_ratio(row))}x"
    cell = " / ".join(_costs(row)) + (f": {ratio} ✗" if _missed(row) else f": **{ratio}**")
    spread = _range(row["ratios"])
    return f"{cell} ({spread})" if " to " in spread else cell


def chart(results: list[dict], path: pathlib.Path) -> None:
    """The speed-up in every row that has a peer, with a line for its range."""
    import matplotlib.pyplot as plt

    rows = [
        (row, first)
        for section in SECTIONS
        if section != "launches"
        for row in _by_row(results, section)
        if (first := next(iter(row.values())))["peer"].startswith(_PEERS)
    ]
    figure, axes = plt.subplots(figsize=(11, 0.19 * len(rows) + 1), layout="constrained")
    for version, marker in zip(
        dict.fromkeys(x for row, _ in rows for x in row), "osD^v", strict=False
    ):
        own = {y: row[version] for y, (row, _) in enumerate(rows) if version in row}
        medians = [_ratio(row) for row in own.values()]
        (points,) = axes.plot(medians, list(own), marker, markersize=4, label=f"JAX {version}")
        lowest, highest = ([end(x["ratios"]) for x in own.values()] for end in (min, max))
        axes.hlines(list(own), lowest, highest, points.get_color())
    labels = [f"{x['work']} vs {x['peer']}".replace("`", "") for _, x in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(
        xscale="log",
        ylim=(len(rows), -1),
        xlabel="peer's cost / jaxbuf's cost (above 1, jaxbuf is better)",
    )
    left, right = axes.get_xlim()
    ticks = [x for x in (0.02, 0.1, 0.5, 1, 2, 5, 10, 100, 1000) if left <= x <= right]
    axes.set_xticks(ticks, [f"{x:g}x" for x in ticks])
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=pathlib.Path)
    parser.add_argument("--chart", type=pathlib.Path)
    arguments = parser.parse_args()
    print(tables(read(arguments.results)))
    if arguments.chart:
        chart(read(arguments.results), arguments.chart)
