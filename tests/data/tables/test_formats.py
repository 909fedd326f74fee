import json

import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax import TkgError

FACTS = {("Elm", "visits", "Ash", f"2020-01-0{day}") for day in (1, 2, 3)}
RECORDS = [dict(zip(("subject", "relation", "object", "date"), fact, strict=True)) for fact in sorted(FACTS)]


def test_nested_fields_have_dotted_names(tmp_path):
    records = [{**record, "subject": {"login": "Elm", "tags": [{"a": 1}]}} for record in RECORDS]
    (path := tmp_path / "e.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert named_facts(tkg_jax.load(path, subject_column="subject.login")) == FACTS
    with pytest.raises(TkgError, match=r"among .*'subject\.login'"):
        tkg_jax.load(path)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("content", [{"count": 3, "data": RECORDS, "tags": ["a"]}, {"results": {"rows": RECORDS}}])
def test_records_inside_an_object(tmp_path, content, indent):
    (path := tmp_path / "e.json").write_text(json.dumps(content, indent=indent))
    assert named_facts(tkg_jax.load(path)) == FACTS


def test_two_lists_of_records_are_refused(tmp_path):
    (path := tmp_path / "e.json").write_text(json.dumps({"old": RECORDS, "new": RECORDS}))
    with pytest.raises(TkgError, match=r"several lists of records: \['old', 'new'\]"):
        tkg_jax.load(path)
