"""Printing an evaluation as text, with one column for each algorithm."""

from collections.abc import Iterator

from yoda_stream.common.tables import print_table
from yoda_stream.evaluation.report import Estimate, Evaluation

_MAX_PRINTED_ITEMS = 5
_ACRONYMS = ("hr", "mrr", "ndcg", "f1")


def format_metric_label(metric: str, top: int) -> str:
    """Return the label of `metric` at list length `top`, such as `HR@10`."""
    return f"{metric.upper() if metric in _ACRONYMS else metric.capitalize()}@{top}"


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the method, metrics, breakdown and sample cases of `evaluation`."""
    results = evaluation.results
    top = evaluation.top
    names = [result.algorithm for result in results]
    retrained = ", retraining as a worker would" if evaluation.mode == "stream" else ""
    if evaluation.placement:
        print(f"Placement {evaluation.placement}, predicting {evaluation.task}.")
    print(
        f"Split {evaluation.split}{retrained}.\n"
        f"{evaluation.n_training_events:,} training events;"
        f" {evaluation.n_cases:,} cases in {evaluation.n_sessions:,} {evaluation.group_by}s;"
        f" top {top}, exclude {evaluation.exclude}. Percentages, with 95% intervals.\n"
    )
    rows = [
        [
            format_metric_label(metric, top),
            *(_format_estimate(result.metrics[metric]) for result in results),
        ]
        for metric in results[0].metrics
    ]
    biases = (result.popularity_bias for result in results)
    rows += [
        ["Catalogue coverage", *(f"{100 * result.coverage:.1f}" for result in results)],
        ["Popularity bias", *("-" if bias is None else f"{bias:.2f}x" for bias in biases)],
        ["Training time", *(f"{result.training_s:.2f} s" for result in results)],
        ["Time per list", *(f"{result.list_us:,.1f} us" for result in results)],
    ]
    if evaluation.same_category is not None:
        label = f"Same category (targets: {100 * evaluation.same_category:.1f})"
        rows.append([label, *(f"{100 * (result.same_category or 0):.1f}" for result in results)])
    print_table(["", *names], rows, is_numeric=True)
    if results[0].breakdown:
        print()
        print_table(
            [f"HR@{top} / MRR@{top}", "cases", *names],
            _format_breakdown_rows(evaluation),
            is_numeric=True,
        )
    for line in _format_sample_lines(evaluation):
        # Titles may contain terminal control characters.
        print("".join(character if character.isprintable() else " " for character in line))


def _format_estimate(value: Estimate) -> str:
    return f"{100 * value.mean:.2f} ({100 * value.low:.1f}-{100 * value.high:.1f})"


def _format_breakdown_rows(evaluation: Evaluation) -> Iterator[list[str]]:
    for name, segment in evaluation.results[0].breakdown.items():
        segment_metrics = (result.breakdown[name].metrics for result in evaluation.results)
        cells = (
            f"{100 * metrics['hr'].mean:.1f} / {100 * metrics['mrr'].mean:4.1f}"
            for metrics in segment_metrics
        )
        yield [name, f"{segment.n_cases:,}", *cells]


def _format_sample_lines(evaluation: Evaluation) -> Iterator[str]:
    for index, first in enumerate(evaluation.results[0].samples):
        yield ""
        yield f"Clicked: {' > '.join(first.clicked)}"
        yield f"Next:    {first.next_click}"
        for result in evaluation.results:
            sample = result.samples[index]
            outcome = f"hit at {sample.rank}" if sample.rank else "miss"
            titles = " | ".join(sample.listed[:_MAX_PRINTED_ITEMS])
            yield f"  {result.algorithm} ({outcome}): {titles}"
