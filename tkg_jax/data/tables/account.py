"""The account of a table's rows: read = kept + dropped, by reason."""

from collections.abc import Iterator, Mapping
from typing import Any

from tkg_jax._util.errors import counted
from tkg_jax._util.reading import Reading

Account = Mapping[str, Any]
"""The number of rows `read` and `kept`, and a dictionary of those `dropped`, by reason."""

REPEATED, IN_EARLIER_TABLE = "repeats a fact within its period", "repeats a row of an earlier table"
HEADER, TAGS, BROKEN = "repeats the header", "holds #tags", "bad line"
EARLIER, LATER, TOO_EARLY = "before --first-date", "after --last-date", "too early, before the run's first period"

_SET_APART = REPEATED, IN_EARLIER_TABLE, HEADER, TAGS, EARLIER, LATER
"""The reasons for dropping a row that lose nothing that the user wanted."""
_MUCH_LOST, _MUCH_MERGED = 1 / 10, 1 / 3
"""The shares of the rows that earn a warning. Event data repeats itself as a matter of course."""


def describe_rows(rows: Account) -> str:
    dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in rows["dropped"].items())
    return f"{counted(rows['read'], 'row')} read: {rows['kept']:,} kept{dropped}"


def remedy_for(dropped: Mapping[str, int], reading: Reading) -> str:
    """Return the remedy for the commonest reason why rows were dropped."""
    reasons = {reason: count for reason, count in dropped.items() if reason not in (REPEATED, HEADER, TAGS)}
    commonest = max(reasons, key=reasons.__getitem__, default=None)
    if commonest is None:
        return "Add rows below its header."
    if commonest in ("blank subject", "blank object") and not reading.keep_one_sided:
        return "Check the columns, or add --keep-one-sided to keep events with one actor."
    if commonest in (EARLIER, LATER):
        return "Widen --first-date and --last-date."
    if commonest == BROKEN:
        return "Leave --skip-bad-lines out to see the first."
    if commonest == TOO_EARLY:
        return "To use earlier events, train on them in a new folder."
    return "Check the columns."


def warnings_about_rows(label: str, rows: Account, reading: Reading) -> Iterator[str]:
    """Yield a warning if many rows were dropped, and one if many were merged."""
    losses = {reason: count for reason, count in rows["dropped"].items() if reason not in _SET_APART}
    lost, merged = sum(losses.values()), rows["dropped"].get(REPEATED, 0)
    if lost > _MUCH_LOST * rows["read"]:
        reasons = ", ".join(f"{count:,} ({reason})" for reason, count in losses.items())
        yield f"{label}: {lost:,} of {rows['read']:,} rows are dropped: {reasons}. {remedy_for(losses, reading)}"
    if merged > _MUCH_MERGED * (merged + rows["kept"]) and reading.period is None:
        yield (
            f"{label}: {merged + rows['kept']:,} rows fall together into {rows['kept']:,} facts. If they are different "
            f"events, choose a finer --time-column or --relation-column, or train with a shorter --period."
        )
