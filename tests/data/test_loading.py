"""Two rules, over generated tables in every form: no row is lost, and observing the rest equals reading the whole."""

import csv

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax._util.reading import Reading
from tkg_jax.data.growth import with_events
from tkg_jax.data.tables.events import read_events
from tkg_jax.data.undo import Undo, undone

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")

NAMES = ["NA", "007", "7", "Elm, North", 'The "Ash"', '"Old" Oak', "Zoë; 東", "#1", "a|b"]
KINDS = dict(subject_kind_column="first kind", object_kind_column="second kind")


def unquoted(frame, path):
    path.write_text("".join("\t".join(row) + "\n" for row in [frame.columns, *frame.to_numpy()]), "utf-8")


def spaced(frame, path):
    frame.replace("", "-").to_csv(path, sep=" ", index=False)


WRITERS = {
    "comma.csv": lambda frame, path: frame.assign(note="two,\nlines").to_csv(path),
    "semicolon.csv": lambda frame, path: frame.to_csv(path, sep=";", quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "quoted.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "unquoted.tsv": unquoted,
    "spaces.txt": spaced,
    "e.csv.gz": pd.DataFrame.to_csv,
    "e.zip": pd.DataFrame.to_csv,
    "e.json": lambda frame, path: frame.replace("", None).to_json(path, orient="records"),
    "e.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "e.parquet": pd.DataFrame.to_parquet,
    "e.xlsx": pd.DataFrame.to_excel,
}


def generate(rng, intervals):
    """Sixty rows over twenty days, with blanks, repeats, and intervals that are open or reversed."""

    def drawn(values, blank=0.03):
        return np.where(rng.random(60) < blank, "", values)

    start = np.datetime64("2020-01-01") + rng.integers(20, size=60)
    frame = pd.DataFrame({end: drawn(rng.choice(NAMES, 60)) for end in ("subject", "object")})
    frame["relation"] = drawn(rng.choice(["020", "20"], 60))
    for column in KINDS.values():
        frame[column] = drawn(rng.choice(["user", "item"], 60))
    frame["start" if intervals else "time"] = drawn(start.astype(str))
    if intervals:
        frame["end"] = drawn((start + rng.integers(-1, 6, size=60)).astype(str), blank=0.3)
    return pd.concat([frame, frame[:3]], ignore_index=True)


def history_of(frame, kinds, mirror):
    """The facts, worked out row by row."""
    rows = []
    for row in frame.to_dict("records"):
        start, end = row.get("start", row.get("time")), row.get("end", row.get("time"))
        ends = [(row[KINDS[f"{end}_kind_column"]] if kinds else "-", row[end]) for end in ("subject", "object")]
        if all([*ends[0], *ends[1], row["relation"], start or end]) and not start > end > "":
            rows.append((ends, row["relation"], start or end, end))
    last = max(max(start, end) for *_, start, end in rows)
    return {
        (subject, relation, object_, str(day))
        for ends, relation, start, end in rows
        for subject, object_ in ([ends, ends[::-1]] if mirror else [ends])
        for day in np.arange(np.datetime64(start), np.datetime64(end or last) + 1)
    }


def history_in(graph):
    entities = list(zip(graph.kinds or "-" * len(graph.entities), graph.entities, strict=True))
    facts = {(entities[s], graph.relations[r], entities[o], graph.calendar.label(t)) for s, r, o, t in graph.facts}
    assert len(facts) == len(graph.facts)
    assert set(entities) == {fact[end] for fact in facts for end in (0, 2)}
    return facts


@pytest.mark.parametrize("intervals", [False, True])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(WRITERS)))
def test_every_row_is_read_whether_at_once_or_in_parts(tmp_path, seed, name, intervals):
    def written(part):
        WRITERS[name](part, tmp_path / name)
        return tmp_path / name

    rng, kinds, mirror = np.random.default_rng(seed), seed % 2 == intervals, seed % 3 == 0
    frame, options = generate(rng, intervals), dict(missing="-", as_name="NA", mirror=mirror, **KINDS if kinds else {})
    whole = tkg_jax.load(written(frame), **options)
    assert whole.rows["read"] == len(frame) == whole.rows["kept"] + sum(whole.rows["dropped"].values())
    assert history_in(whole) == history_of(frame, kinds, mirror)

    # The first part has the earliest rows. Each later one has some that are late and some that are not.
    starts = frame["start" if intervals else "time"]
    if intervals:  # A later row with the start of an open one, or with none, would end that.
        pair = np.sort(frame[["subject", "object"]], axis=1).sum(axis=1)
        opened = frame["end"] == ""
        could_end = [
            (opened & (pair == own) & starts.isin([start] if start else starts)).any()
            for own, start in zip(pair, starts, strict=True)
        ]
        frame, starts = (rows[opened | ~np.array(could_end)] for rows in (frame, starts))
    part = np.where(starts < "2020-01-08", 0, rng.integers(1, 4, len(frame)))
    graph = first = tkg_jax.load(written(frame[part == 0]), **options)
    for number in 1, 2, 3:
        graph, counts = with_events(graph, read_events([written(frame[part == number])], Reading(**options), graph))
        assert counts["rows"]["read"] == sum(part == number)
        assert history_in(graph) == history_of(frame[part <= number], kinds, mirror)
    earlier = undone(graph, [Undo.between(first, graph)])
    assert (named_facts(earlier), earlier.open_triples.tolist()) == (named_facts(first), first.open_triples.tolist())
