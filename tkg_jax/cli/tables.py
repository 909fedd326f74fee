"""Results as tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tkg_jax._util.errors import counted
from tkg_jax._util.text import printable
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.data.summary import describe_features, describe_notes, describe_stretches
from tkg_jax.data.tables.account import describe_rows
from tkg_jax.studies.results_table import PROTOCOL_OPTIONS

_FACTS_SHOWN = 5
_CONDITIONAL = "These probabilities are conditional: they assume that such a fact happens."
_PERIODS_SHOWN = 14
_FORECAST_METRICS = {
    "precision": ("precision", ".1%"),
    "mean_probability": ("mean probability", ".1%"),
    "recall": ("recall", ".1%"),
    "brier": ("Brier score", ".4f"),
}
_FORMATS = {"score": "{:.4g}", "probability": "{:.1%}", "copy": "{:.0%}", "generation": "{:.0%}"}
_FORMATS |= {"confidence": "{:.1%}", "lift": "{:.1f}", "hits": "{:.0f}"}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(name, justify="right" if i else "left", overflow="fold") for i, name in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def print_frame(frame: pd.DataFrame, **formats: str) -> None:
    texts = {name: frame[name].map(form.format) for name, form in (_FORMATS | formats).items() if name in frame}
    print_table(list(frame.columns), frame.assign(**texts).fillna("?").itertuples(index=False))


def print_summary(summary: Mapping[str, Any]) -> None:
    print(printable(f"{summary['name']}: {_sizes(summary['entities'], summary['relations'], summary['facts'])}"))
    print(f"{counted(summary['times'], 'time')}, from {summary['first']} to {summary['last']}")
    print(describe_rows(summary["rows"]))
    if not summary["splits"]:
        print(summary["not_split"])
        return
    columns = {split: _split_column(figures) for split, figures in summary["splits"].items()}
    print_table(["", *columns], ([row, *(c[row] for c in columns.values())] for row in columns["train"]))
    if summary["chronological"]:
        print("The splits follow each other in time: a set for forecasting.")
    else:
        print("The splits overlap in time: a set for completion.")
    for note in describe_notes(summary["notes"]) + describe_features(summary):
        print(note)
    if benchmark := CATALOGUE.get(summary["name"]):
        print(f"Source: {benchmark.credit}.")


def print_observed(counts: Mapping[str, Any]) -> None:
    """Print what `observe` changed in a run's history."""
    if "rows" in counts:
        print(describe_rows(counts["rows"]))
        _print_changes(counts)
        entities = counted(counts["new_entities"], "new entity", "new entities")
        print(f"{entities}, {counted(counts['new_relations'], 'new relation')}; the history ends at {counts['last']}")
    elif counts.get("new_facts"):
        print(f"{counted(counts['new_facts'], 'fact')} added, for the intervals without an end")
    if "through" in counts:
        begun = f" {counts['begun']} has only begun; if it is complete, say so with --through."
        print(f"Observed through {counts['through']}.{'' if counts['begun'] is None else begun}")
    for line in describe_features(counts):
        print(line)


def _print_changes(counts: Mapping[str, Any]) -> None:
    changes = f"{counted(counts['new_facts'], 'fact')} added, {counts['known_facts']:,} known already"
    if counts["recounted_facts"]:
        changes += f", {counts['recounted_facts']:,} with a new count"
    if "replaced" in counts:
        changes = f"From {describe_stretches(counts['replaced'])}: {counts['removed_facts']:,} removed, {changes}"
    elif counts["ended_intervals"]:
        ended, removed = counted(counts["ended_intervals"], "interval"), counted(counts["removed_facts"], "fact")
        changes += f"; {ended} ended, which removed {removed}"
    print(changes)
    changed = counts.get("changed_in", {})
    if in_splits := ", ".join(f"{n:,} in {part}" for part, n in changed.items() if n and part != "observed"):
        print(f"The splits change too: {in_splits}. The weights and `evaluate` follow when training resumes.")


def print_undone(counts: Mapping[str, Any]) -> None:
    """Print what `observe --undo` removed and restored."""
    removed = _sizes(*(counts[f"removed_{kind}"] for kind in ("entities", "relations", "facts")))
    restored = f", {counted(counts['restored_facts'], 'fact')} restored" if counts["restored_facts"] else ""
    print(f"{removed} removed{restored}; the history ends at {counts['last']}")


def _sizes(entities: int, relations: int, facts: int) -> str:
    return f"{counted(entities, 'entity', 'entities')}, {counted(relations, 'relation')}, {counted(facts, 'fact')}"


def print_answers(answers: pd.DataFrame) -> None:
    _print_without_explanations(answers)
    if "probability" in answers:
        conditions = set(answers.get("condition", ()))
        print(printable(conditions.pop() if len(conditions) == 1 else _CONDITIONAL), "`forecast` assumes nothing.")
    _print_explanations(answers)


def _list_columns(answers: pd.DataFrame) -> list[Any]:
    return [name for name in answers if len(answers) and isinstance(answers[name].iloc[0], list)]


def _print_without_explanations(answers: pd.DataFrame) -> None:
    print_frame(answers.drop(columns=[*_list_columns(answers), "evidence_count", "note", "condition"], errors="ignore"))


def _print_explanations(answers: pd.DataFrame) -> None:
    chains = [name for name in _list_columns(answers) if name not in ("evidence", "rules")]
    for answer in answers.to_dict("records") if "evidence_count" in answers else ():
        _print_evidence(answer)
        for chain in (chain for name in chains for chain in answer[name]):
            # A path through a third entity has two facts, or only one if that entity is in the subject's group.
            print("    by way of a partner:" if len(chain) > 1 else "    by way of the same group:")
            for fact in chain:
                print(f"        {_dated(fact)}")


def print_in_sample_note(answers: pd.DataFrame) -> None:
    if "in_sample" in answers and answers["in_sample"].any():
        print("The in-sample answers are no forecasts: the model was fitted on facts of their time or later.")


def _print_evidence(answer: Mapping[Any, Any]) -> None:
    facts, count = answer["evidence"][:_FACTS_SHOWN], answer["evidence_count"]
    query = f"query {answer['query']}, " if "query" in answer else ""
    if query and "score" in answer and pd.isna(answer.get("entity")):  # A row does not say which of the two was asked.
        name = "{relation}, {time}".format(**answer)
    elif "score" in answer:
        name = next(answer[part] for part in ("entity", "relation", "time") if not pd.isna(answer.get(part)))
    else:
        name = "{subject} | {relation} | {object}".format(**answer)
    noun = "fact" if "rules" in answer else "earlier fact"
    amount = counted(count, noun) if count else f"no {noun}s"
    rank = f"{answer['rank']}. " if "rank" in answer else ""
    print(printable(f"{query}{rank}{name}: {amount}"))
    for fact in facts:
        print(f"    {_dated(fact)}")
    if count > len(facts):
        print(f"    and {count - len(facts):,} more")
    for rule in answer.get("rules", [])[:_FACTS_SHOWN]:
        print(printable(f"    rule  {rule['rule']}{_effect(rule)}"))
    if answer.get("note"):
        print(printable(f"    {answer['note']}"))


def _dated(fact: Mapping[str, str]) -> str:
    return printable("{time}  {subject} | {relation} | {object}".format(**fact) + _effect(fact))


def _effect(reason: Mapping[str, Any]) -> str:
    return f"  (score {-reason['effect']:+.2f} without it)" if "effect" in reason else ""


def print_events(events: pd.DataFrame) -> None:
    if "query" not in events:
        first, last, so_far = (events.attrs[name] for name in ("time", "until", "so_far"))
        if so_far:
            print(f"{first} has begun, with {counted(so_far, 'fact')} so far.")
        when = f"in {'the rest of ' * bool(so_far)}{first}" if first == last else f"from {first} until {last}"
        print(f"The probability that each event happens {when}:")
    _print_without_explanations(events)
    _print_explanations(events)


def print_surprises(events: pd.DataFrame) -> None:
    for happened, title in (True, "The least expected events of {}:"), (False, "Expected in {}, and did not come:"):
        print(title.format(events.attrs["time"]))
        print_frame(events[events["happened"] == happened].drop(columns="happened"), probability="{:.3%}")
    if count := events.attrs["with_new_names"]:
        print(f"{counted(count, 'other event')} brought a new name, and could not be forecast.")


def print_backtest(record: Mapping[str, Any]) -> None:
    periods, shown = record["periods"], record["periods"][-_PERIODS_SHOWN:]
    if len(shown) < len(periods):
        print(f"The latest {len(shown)} periods. --json has them all.")
    rows = (
        [period["time"], f"{period['happened']:,}", *(_figure(period, name) for name in _FORECAST_METRICS)]
        for period in shown
    )
    print_table(["period", "events", *(title for title, _ in _FORECAST_METRICS.values())], rows)
    span = f"{counted(len(periods), 'period')}, from {periods[0]['time']} until {periods[-1]['time']}"
    print(f"The top {record['top']} of {span}, with 95% intervals:")
    _print_forecast_metrics(record, record["frequency"])


def print_forecast_evaluation(result: Mapping[str, Any]) -> None:
    print("{split} split, the top {top} of each of {periods} periods with facts, data {fingerprint}".format(**result))
    if result["in_sample"]:
        print("These figures are in-sample: the best epoch was chosen on this split.")
    _print_forecast_metrics(result["model"], result["frequency"])


def _print_forecast_metrics(*methods: Mapping[str, Any]) -> None:
    names = "the model", "the most frequent recent facts"
    rows = (
        [title, *(_figure(method, name) + _interval_text(method["intervals"][name], form) for method in methods)]
        for name, (title, form) in _FORECAST_METRICS.items()
    )
    print_table(["", *names], rows)
    bins = []
    for name, method in zip(("the model", "frequency"), methods, strict=True):
        for bin_ in method["reliability"]:
            happened = f"{bin_['happened']:.1%}{_interval_text(bin_['interval'], '.1%')}"
            bins.append([name, f"{bin_['events']:,}", f"{bin_['probability']:.1%}", happened])
    print_table(["reliability", "events", "forecast", "happened"], bins)


def _figure(figures: Mapping[str, Any], name: str) -> str:
    return "" if figures[name] is None else format(figures[name], _FORECAST_METRICS[name][1])


def _interval_text(interval: Sequence[float] | None, form: str) -> str:
    return f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def _split_column(figures: Mapping[str, Any]) -> dict[str, object]:
    column = {
        "facts": f"{figures['facts']:,}",
        "first": figures["first"],
        "last": figures["last"],
        "entities unseen in training": f"{figures['unseen_entities']:,}",
        "facts with such an entity": f"{figures['facts_with_unseen_entities']:,}",
    }
    for side, shares in figures.get("repeated_answers", {}).items():
        column["facts seen at an earlier time"] = f"{shares['facts']:.1%}"
        column[f"{side} queries with a repeated answer"] = f"{shares['queries']:.1%}"
    return column


def _print_protocol(result: Mapping[str, Any]) -> None:
    protocol = result["protocol"]
    parts = [f"{protocol['split']} split", f"{protocol['filter']} filter"]
    parts += [words for option, words in PROTOCOL_OPTIONS.items() if protocol.get(option)]
    if protocol["history"]:
        parts.append(f"{protocol['history']} history")
    print(*parts, f"data {result['fingerprint']}", sep=", ")


def print_evaluation(result: Mapping[str, Any]) -> None:
    _print_protocol(result)
    groups = {"all": result, **result["by_side"], **{f"{k} answer": v for k, v in result["by_answer"].items()}}
    rows = []
    for name, metrics in groups.items():
        shares = (f"{100 * metrics[share]:.2f}" for share in ("mrr", "hits@1", "hits@3", "hits@10"))
        rows.append([name, f"{metrics['queries']:,}", *shares, f"{metrics['mr']:.1f}"])
    print_table(["", "queries", "MRR", "Hits@1", "Hits@3", "Hits@10", "MR"], rows)
    if result["self_first"] is not None:
        print(f"{result['self_first']:.1%} of the queries score their own entity first.", end=" ")
    print(f"{result['tied']:.1%} tie with another candidate.")
    if "average_precision" in result:
        print(f"Average precision, against one random object each: {100 * result['average_precision']:.2f}")
