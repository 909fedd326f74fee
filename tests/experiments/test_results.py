import re

import pytest
import results
from matplotlib.colors import to_rgba
from PIL import Image

SOURCE = """
[scores]
picture = { file = "scores.png", plot = "beside-published" }
columns = ["model", "Hits@1", "MRR", "published MRR"]
rows = [["`x`", 9, 1.50, 2], ["y", 9, 3.26, ""], ["z", 9, 5, 4.5]]

[sets]
columns = ["single-step", "`a`", "`b`"]
rows = [["ours", 1.5, ""], ["theirs, published", 3, 4]]

[headline]
columns = ["model", "MRR", "note"]
rows = [["y", "{scores / y / MRR}", "one"], ["y", "{sets / theirs, published / b}", "two"]]
"""
TABLES = results.read_tables(SOURCE)


def out_of_step(root):
    tables = results.read_tables((root / "docs" / "results.toml").read_text("utf-8"))
    pages = {page.relative_to(root).as_posix(): page.read_text("utf-8") for page in results.pages(root)}
    stale = [name for name, text in pages.items() if results.with_tables(text, tables) != text]
    for name, table in tables.items():
        if not any(f"<!-- results: {name} -->\n" in text for text in pages.values()):
            stale.append(name)
        if "picture" in table:
            with Image.open(root / "docs" / table["picture"]["file"]) as picture:
                if picture.info.get("Description") != results.markdown(table, tables):
                    stale.append(table["picture"]["file"])
    return stale


def test_the_pages_and_pictures_show_the_results_file():
    assert out_of_step(results.ROOT) == [], "run experiments/results.py"


def test_every_table_of_figures_on_the_results_pages_comes_from_the_results_file():
    text = "".join(page.read_text("utf-8") for page in results.ROOT.glob("docs/results/*.md"))
    unmarked = re.sub(r"<!-- results: \S+ -->\n\n(\|.*\n)+", "", text)
    assert unmarked != text and not re.search(r"\| -?\d+\.\d+ \|", unmarked)


def test_a_changed_figure_puts_its_table_its_quotation_and_its_picture_out_of_step(tmp_path):
    docs, readme = tmp_path / "docs", tmp_path / "README.md"
    docs.mkdir()
    (docs / "results.toml").write_text(SOURCE)
    (docs / "results.md").write_text("<!-- results: scores -->\n\n<!-- results: sets -->\n")
    readme.write_text("Above.\n\n<!-- results: headline -->\n\nBelow.\n")
    results.write(tmp_path)
    table = "| model | MRR | note |\n|---|---:|---|\n| y | 3.3 | one |\n| | 4 | two |\n"
    assert readme.read_text() == f"Above.\n\n<!-- results: headline -->\n\n{table}\nBelow.\n"
    assert "| `x` | 9 | 1.50 | 2 |\n| y | 9 | 3.26 | |\n" in (docs / "results.md").read_text()
    assert out_of_step(tmp_path) == []

    (docs / "results.toml").write_text(SOURCE.replace("3.26", "7.26"))
    assert out_of_step(tmp_path) == ["README.md", "docs/results.md", "scores.png"]


def test_a_short_row_and_an_ambiguous_quotation_are_refused():
    with pytest.raises(ValueError, match="sets has 3 columns"):
        results.read_tables(SOURCE.replace('1.5, ""', "1.5"))
    with pytest.raises(ValueError, match="names 2"):
        results.quoted("headline / y / MRR", TABLES)


def test_each_score_is_drawn_beside_its_published_one():
    (axes,) = results.beside_published(TABLES["scores"]).axes
    lines, *marks = axes.collections
    assert [label.get_text() for label in axes.get_yticklabels()] == ["x", "z"]
    assert [segment.tolist() for segment in lines.get_segments()] == [[[1.5, 0], [2, 0]], [[5, 1], [4.5, 1]]]
    drawn = {mark.get_label(): mark.get_offsets().tolist() for mark in marks}
    assert drawn == {"tkg-jax": [[1.5, 0], [5, 1]], "published": [[2, 0], [4.5, 1]]}
    assert axes.yaxis_inverted()


def test_each_data_set_has_a_panel_in_which_published_bars_are_grey():
    figure = results.by_data(TABLES["sets"])
    widths = {axes.get_title(): [bar.get_width() for bar in axes.patches] for axes in figure.axes}
    assert widths == {"a": [1.5, 3], "b": [0, 4]}
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["ours", "theirs, published"]
    assert figure.get_supxlabel() == "single-step test MRR (%)"
    for axes in figure.axes:
        assert [bar.get_facecolor() for bar in axes.patches] == [to_rgba("C0"), to_rgba("darkgrey")]
        assert axes.yaxis_inverted()
