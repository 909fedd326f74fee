import numpy as np
import pytest

from tkg_jax import Graph, TkgError, TkgWarning, load
from tkg_jax.data import Calendar, summarise
from tkg_jax.data.graph import SPLITS

BY_ID = {
    "train.txt": "0    \t0    \t1  \t24\t0\n1\t1\t2\t48\t0\n0\t0\t1\t96\t0\n0\t0\t1\t96\t0\n",
    "valid.txt": "0\t0\t1\t120\t0\n0\t0\t2\t120\t0\n",
    "test.txt": "3\t1\t0\t144\t0\n",
    "stat.txt": "5\t2\t0",
    "entity2id.txt": 'NA\t1\t1913-##-##\t####-##-##\n007\t0\nSay "hi"\t3\nnan\t2\n',
    "relation2id.txt": "020\t0\n20\t1\n",
}
BY_NAME = {
    "train.txt": 'São Paulo\tMeet, "talk"\tNone\t2014-03-01\nNone\t020\t007\t2014-02-27\n',
    "valid.txt": "007\t020\tNone\t2014-02-28\n",
    "test.txt": "7\t20\tNone\t2014-02-27\n",
}


@pytest.fixture
def read(tmp_path):
    def write_and_load(files, **options):
        for name, text in files.items():
            if text is not None:
                (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path, **options)

    return write_and_load


def test_ids_with_padding_stride_and_repeated_rows(read):
    graph = read(BY_ID)
    assert graph.entities == ("007", "NA", "nan", 'Say "hi"', "4")
    assert graph.relations == ("020", "20")
    assert graph.train.tolist() == [[0, 0, 1, 0], [1, 1, 2, 1], [0, 0, 1, 3], [0, 0, 1, 3]]
    assert graph.calendar.label(graph.test[0, 3]) == 144
    assert graph.is_chronological


def test_ids_alone_give_the_sizes(read):
    graph = read({name: BY_ID[name] for name in ("train.txt", "valid.txt", "test.txt")})
    assert (graph.entities, graph.relations) == (("0", "1", "2", "3"), ("0", "1"))


def test_names_stay_text_and_days_without_events_count(read):
    graph = read(BY_NAME)
    assert graph.entities == ("007", "7", "None", "São Paulo")
    assert graph.relations == ("020", "20", 'Meet, "talk"')
    assert graph.train.tolist() == [[3, 2, 2, 2], [2, 0, 0, 0]]
    assert graph.calendar == Calendar("2014-02-27", "day")
    assert not graph.is_chronological


@pytest.mark.parametrize("files", [BY_ID, BY_NAME])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\t\t\n \n"),
        lambda text: text.replace("\t", " \t ").replace("\n", "\t\n"),
        str.rstrip,
    ],
)
def test_everyday_forms_read_the_same(read, files, resave):
    clean, resaved = read(files), read({name: resave(text) for name, text in files.items()})
    assert (resaved.fingerprint, resaved.entities, resaved.calendar) == (
        clean.fingerprint,
        clean.entities,
        clean.calendar,
    )


def test_a_missing_validation_split_is_cut_from_the_end_of_training(read):
    graph = read(BY_ID | {"valid.txt": None})
    assert (graph.train[:, 3].tolist(), graph.valid[:, 3].tolist(), len(graph.test)) == ([0, 1], [3, 3], 1)
    assert list(graph.notes.values()) == [2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BY_ID | {"test.txt": None}, "test.txt is missing"),
        ({"train.csv": "a,r,b,1", "test.csv": "a,r,b,2"}, "train.txt is missing.*name their files"),
        (BY_NAME | {"train.txt": '<a>\t<r>\t<b>\n<a>\t<r>\t<b>\t<occursSince>\t"2004-##-##"'}, "layout that is not"),
        (BY_NAME | {"train.txt": "a\tr\tb\n"}, "layout that is not read: 1 of its 1 rows have no time"),
        (BY_ID | {"train.txt": "0 0 1 24\n1 1 2 48\n"}, "layout that is not read: 2 of its 2 rows.*tab-separated"),
        (BY_NAME | {"train.txt": BY_NAME["train.txt"] + "a\tr\tb\n"}, "train.txt, line 3: expected subject"),
        (BY_ID | {"valid.txt": "\n"}, "valid.txt is empty"),
        (BY_ID | {"train.txt": ""}, "train.txt is empty"),
        (BY_ID | {"valid.txt": "0\t0\t1\t120\t0\n\n0\t0\t1\n"}, "valid.txt, line 3: expected subject"),
        (BY_ID | {"valid.txt": "0\t0\t1\t120\t0" + "\t1" * 9}, "valid.txt, line 1: too many fields"),
        (BY_ID | {"valid.txt": "0\t0\t1\t120\t0\n" + "1\t" * 20}, "valid.txt.*line 2"),
        (BY_ID | {"valid.txt": "0\t0\t1\t120\t0\n0\tx\t1\t120\t0"}, "valid.txt, line 2: .*'x'"),
        (BY_ID | {"test.txt": "0\t0\t5\t144\t0"}, "test.txt, line 1: entity id 5 is out of range .0 to 4"),
        (BY_ID | {"test.txt": "0\t-1\t1\t144\t0"}, "relation id -1 is out of range"),
        (BY_ID | {"test.txt": "0\t0\t1\t1700000000001\t0"}, "past the limit"),
        (BY_ID | {"relation2id.txt": "a\t0\nb\t0\n"}, "relation2id.txt, line 2: id 0 already"),
        (BY_ID | {"train.txt": "NaN\t0\t1\t24\t0\n" + BY_ID["train.txt"]}, "line 1: .* name where most rows have ids"),
        (BY_ID | {"stat.txt": "99999999999\t2"}, "stat.txt, line 1"),
        (BY_NAME | {"test.txt": "a\tb\tc\t2014-02-30"}, "test.txt, line 1: '2014-02-30' is not a possible date"),
        (BY_NAME | {"test.txt": "é\tb\tc\t2014-02-03".encode("latin-1")}, "test.txt is not UTF-8"),
    ],
)
def test_bad_input_names_its_cause(read, files, message):
    with pytest.raises(TkgError, match=message):
        read(files)


def steps(*times):
    return "".join(f"{row}\t0\t9\t{time}\n" for row, time in enumerate(times))


SHARED_BOUNDARY = {"train": steps(0, 1, 2, 3), "valid": steps(3, 4), "test": steps(4, 5)}


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({"split": "time"}, [[0, 1, 2, 3, 3], [4, 4], [5]]),
        ({"valid_from": 2, "test_from": 4}, [[0, 1], [2, 3, 3], [4, 4, 5]]),
        ({"valid_share": 0.5, "test_share": 0.2}, [[0, 1, 2], [3, 3, 4, 4], [5]]),
    ],
)
def test_a_folder_is_split_anew(read, options, times):
    published, graph = read(SHARED_BOUNDARY), read(SHARED_BOUNDARY, **options)
    assert [graph.split(split)[:, 3].tolist() for split in SHARED_BOUNDARY] == times
    assert sorted(graph.facts.tolist()) == sorted(published.facts.tolist())
    assert graph.is_chronological and not published.is_chronological


def test_a_new_random_split_keeps_repeated_rows_together(read):
    graph = read(BY_ID, split="random")
    homes = [[0, 0, 1, 3] in graph.split(split).tolist() for split in ("train", "valid", "test")]
    assert (len(graph.facts), sum(homes)) == (7, 1)


@pytest.mark.parametrize(
    ("listing", "calendar", "last"),
    [
        ("TimeID,DATE_WK\n" + "".join(f"{n},2020-03-{1 + 5 * n:02}\n" for n in range(6)), ("2020-03-01", "day", 5), 5),
        (
            "".join(f"2020-03-{day:02} 00:00\t{n}\n" for n, day in enumerate([1, 2, 3, 4, 5, 9])),
            ("2020-03-01", "day"),
            8,
        ),
        ("".join(f"{1990 + n}\t{n}\n" for n in range(6)), ("1990", "year"), 5),
        ("".join(f"{n}\t{n}\n" for n in range(6)), (), 5),
    ],
    ids=["header and commas", "uneven", "years", "numbers again"],
)
@pytest.mark.filterwarnings("error")
def test_times_get_their_dates_by_name(read, listing, calendar, last):
    graph = read(SHARED_BOUNDARY | {"time2id.txt": listing})
    assert (graph.calendar, graph.test[-1, 3]) == (Calendar(*calendar), last)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SHARED_BOUNDARY | {"time2id.txt": "2020-03-01\t0\n"}, "time2id.txt is not used.*no date for the time 1"),
        (BY_NAME | {"test.txt": "7\t20\tNone\t2041-02-27\n"}, "test.txt, line 1: 2041-02-27 lies far"),
        (BY_NAME | {"test.txt": "são paulo\t20\tNone\t2014-02-27\n"}, "'São Paulo' and 'são paulo'"),
        ({f"{split}.txt": f"a\tr\tb\t4500{day}\n" for day, split in enumerate(SPLITS)}, "45000 .* a spreadsheet"),
    ],
)
def test_odd_times_and_names_get_a_warning(read, files, message):
    with pytest.warns(TkgWarning, match=message):
        read(files)


def test_both_ways_to_store_an_accent_are_one_name(read):
    graph = read(BY_NAME | {"test.txt": "Sa\u0303o Paulo\t20\tNone\t2014-02-27\n"})
    assert graph.entities == ("007", "None", "São Paulo") and graph.test[0, 0] == graph.train[0, 0]
    assert read(BY_ID | {"entity2id.txt": "Sa\u0303o\t0\n"}).entities[0] == "São"


def test_a_graph_refuses_ids_that_jax_would_clamp():
    good = np.array([[0, 0, 1, 0]])
    with pytest.raises(TkgError, match="Row 0 of the valid split has object 2"):
        Graph(("a", "b"), ("r",), good, np.array([[0, 0, 2, 0]]), good)
    with pytest.raises(TkgError, match=r"test split .* is empty"):
        Graph(("a", "b"), ("r",), good, good, good[:0])


def test_names_and_calendars_built_by_hand():
    facts = np.array([[0, 0, 1, 0]])
    assert Graph(np.array(["a", "b"]), [7], facts, facts, facts).relations == ("7",)
    for arguments, message in (("2014-02-30", "day"), "no possible day"), (("2014", "moon"), "Unknown unit"):
        with pytest.raises(TkgError, match=message):
            Calendar(*arguments)


def test_summary_counts_what_can_be_checked_on_paper(read):
    summary = summarise(read(BY_ID))
    assert (summary["entities"], summary["facts"], summary["first"], summary["last"]) == (5, 7, 24, 144)
    assert summary["splits"]["test"]["unseen_entities"] == 1
    assert summary["splits"]["valid"]["repeated_answers"] == {
        "object": {"facts": 0.5, "queries": 1.0},
        "subject": {"facts": 0.5, "queries": 0.5},
    }
