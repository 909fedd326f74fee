import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax import TkgError

pytestmark = pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")


def times_of(frame, **options):
    return sorted(fact[3] for fact in named_facts(tkg_jax.load(frame, **options)))


@pytest.mark.parametrize("who", [("subject", "relation", "object"), ("src", "relation", "dst")])
@pytest.mark.parametrize("months", [[1, 2, 12], [1.0, 2.0, 12.0], ["Jan", "February", "dec"]])
def test_a_date_in_three_columns(who, months):
    frame = pd.DataFrame(
        dict(zip(who, "arb", strict=True)) | dict(Day=[3, 29, 5], Month=months, Year=[1999, 2000, 2001])
    )
    assert times_of(frame) == ["1999-01-03", "2000-02-29", "2001-12-05"]
    assert times_of(frame.drop(columns="Day")) == ["1999-01", "2000-02", "2001-12"]
    assert times_of(frame, time_column="year") == ["1999", "2000", "2001"]
    with pytest.raises(TkgError, match=r"row 1: .* no possible date.*--time-column"):
        tkg_jax.load(frame.assign(Day=30))


@pytest.mark.parametrize("comment", ["used until the end of the lease at that farm school", "end"])
def test_a_refusal_lists_the_header_and_no_other_row(tmp_path, comment):
    lines = ["Transfers by source and date", "", "Buyer,Seller,Ordered,Comments", f"Elm,Ash,2002,{comment}"]
    (path := tmp_path / "e.csv").write_text("\n".join(lines))
    with pytest.raises(TkgError, match=r"among \['Buyer', 'Seller', 'Ordered', 'Comments'\]"):
        tkg_jax.load(path)


def test_a_refusal_lists_every_column():
    names = [f"case:attribute_{number}" for number in range(30)]
    with pytest.raises(TkgError) as refusal:
        tkg_jax.load(pd.DataFrame([names], columns=names))
    assert str(names) in str(refusal.value)
