"""Markdown tables: a line for each case, and each group's geometric mean beside its target."""

from collections import defaultdict
from statistics import geometric_mean

WORST_ALLOWED = {"cpu": 0.85, "cuda": 0.95}
WORST_IN_SUITE = {"small": 0, "blocks": 0.95}
BANDWIDTH_TARGET = 0.85
ROW_TARGETS = {"sparsemax": 2, "entmax15": 2, "k_sparse": 2}


def line(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def header(columns):
    return f"{line(columns)}\n{line(['---'] * len(columns))}"


def table(records):
    return "\n".join([header(list(records[0])), *(line(each.values()) for each in records)])


def _pass(row):
    text = "forward + backward" if row["backward"] else "forward"
    return f"{text}, queued" if row["clock"] == "queued" else text


def _name(row):
    prefix = {"packed": "packed ", "normalized": "normalized ", "layer": "learned "}
    return prefix.get(row["kind"], "") + row["function"]


def _input(row):
    notes = [each for each in (row["layout"], row["dtype"]) if each not in ("rows", "float32")]
    return " ".join([row["size"], *notes])


def details(row):
    best = row["fastest_peer"]
    record = {
        "function": _name(row),
        "interface": row["interface"],
        "pass": _pass(row),
        "input": _input(row),
        "ogive, µs": f"{1e6 * row['seconds']:.0f}",
        "fastest peer": best,
        "peer, µs": f"{1e6 * row['peers'][best]:.0f}",
        "copy, µs": f"{1e6 * row['floor']:.0f}",
        "speed-up": f"{row['speedup']:.2f}",
    }
    if row["device"] == "cuda":
        peaks = [row["peak_bytes"].get(name) for name in (row["interface"], best)]
        record["of copy bandwidth"] = f"{row['floor'] / row['seconds']:.0%}"
        record["peak MiB, ogive / peer"] = " / ".join(f"{p / 2**20:.0f}" for p in peaks if p)
    return record


def _group(row):
    """A name, and the speed-up over the fastest peer that its geometric mean should reach."""
    suite, on_gpu = row["suite"], row["device"] == "cuda"
    if suite == "small":
        if row["kind"] == "normalized":
            return "small, normalized", 1
        return "small, functions", 1 / 1.75
    if suite == "layouts":
        return f"{_input(row).partition(' ')[2]}, {row['kind']}", None
    if on_gpu:
        return f"{suite}, {row['dtype']}", 1 if suite == "normalized" else None
    if suite == "rows":
        return row["function"], ROW_TARGETS.get(row["function"], 1)
    if suite == "normalized":
        return suite, 2 if row["library"] == "jax" else 3
    return suite, None if suite == "layers" else 2


def verdict(met, text):
    return f"{text}: {'met' if met else 'MISSED'}"


def _gpu_columns(rows):
    share = geometric_mean(row["floor"] / row["seconds"] for row in rows)
    columns = {"of copy bandwidth": verdict(share >= BANDWIDTH_TARGET, f"{share:.0%}, for 85%")}
    # Twice the eager form is asked where torch has no built-in for the whole job.
    eager = [
        min(time for name, time in row["peers"].items() if not name.startswith("compiled"))
        / row["seconds"]
        for row in rows
        if row["library"] == "torch" and "built-in" not in row["peers"]
    ]
    gain = min(eager, default=None)
    return columns | {"worst over eager": verdict(gain >= 2, f"{gain:.2f}, for 2") if gain else ""}


def _over_compiled_peers(rows):
    """In a compiled model the peer is compiled too, and pays for entering the graph as we do."""
    if rows[0]["interface"] != "compile":
        return ""
    gains = [
        min(times) / row["seconds"]
        for row in rows
        if (times := [time for name, time in row["peers"].items() if name.startswith("compiled")])
    ]
    return f"{geometric_mean(gains):.2f}, worst {min(gains):.2f}" if gains else ""


def summary(rows):
    groups = defaultdict(list)
    for row in rows:
        name, target = _group(row)
        if row["library"] == "torch" and not row["compiled_peers"] and row["suite"] != "small":
            name += " (eager peers only)"
        groups[name, row["interface"], _pass(row), target].append(row)
    for (name, interface, direction, target), members in sorted(groups.items()):
        mean = geometric_mean(row["speedup"] for row in members)
        worst = min(members, key=lambda row: row["speedup"])
        least = WORST_IN_SUITE.get(worst["suite"], WORST_ALLOWED[worst["device"]])
        by_size = defaultdict(list)
        for row in members:
            by_size[row["size"]].append(row["speedup"])
        over_floor = geometric_mean(row["seconds"] / row["floor"] for row in members)
        worst_text = f"{worst['speedup']:.2f} ({_name(worst)}, {_input(worst)})"
        yield {
            "group": name,
            "interface": interface,
            "pass": direction,
            "cases": len(members),
            "speed-up": f"{mean:.2f}",
            "target": verdict(mean >= target, f"{target:.2g}") if target else "",
            "by size": ", ".join(f"{s}: {geometric_mean(v):.2f}" for s, v in by_size.items()),
            "worst": worst_text + (f", UNDER {least}" if worst["speedup"] < least else ""),
            "over compiled peers": _over_compiled_peers(members),
            "time over a copy's": f"{over_floor:.2f}",
        } | (_gpu_columns(members) if worst["device"] == "cuda" else {})
