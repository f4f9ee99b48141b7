"""The commands that measure and improve what search finds: finetune, evaluate, compare and duplicates."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lookalike
from lookalike.cli.options import Argument, Fit, Model, Source, Version, with_settings
from lookalike.cli.output import print_json, print_table, say
from lookalike.cli.running import prefect_flows
from lookalike.cli.summary import describe_queries, print_summary
from lookalike.errors import UsageError
from lookalike.io import storage
from lookalike.io.locations import absolute, public_uri
from lookalike.records.summary import CandidateRefusedError
from lookalike.settings import Settings
from lookalike.settings.catalogue import CatalogueSettings
from lookalike.settings.gate import GateSettings
from lookalike.settings.index import IndexSettings
from lookalike.settings.run import WorkerSettings
from lookalike.settings.training import TrainingSettings

if TYPE_CHECKING:
    from lookalike.quality.evaluation import Evaluation

_READING = ("device", "precision", "loaders", CatalogueSettings)


@with_settings(
    Argument("catalogue"),
    *("store", "queries", "max_images", "stage", "single_writer"),
    *(TrainingSettings, CatalogueSettings, WorkerSettings, IndexSettings, GateSettings),
)
def finetune(
    settings: Settings,
    model: Model = None,
    fit: Fit = None,
    rollout: Annotated[bool, typer.Option("--rollout", help="Go straight on to the new model's rollout.")] = False,
) -> None:
    """Train a model on the catalogue's photos, even one a product, and print a reference that --model accepts."""
    if settings.train == "head" and settings.augment:
        raise UsageError("--augment alters images, and a head learns from stored vectors. Use --train blocks.")
    flows = prefect_flows(settings)
    try:
        tuned = flows.finetune(settings, model, fit, rollout)
    except CandidateRefusedError as refusal:
        (print_json if settings.json_output else print_summary)(refusal.summary)
        raise
    if settings.json_output:
        print_json({"model": tuned.model, "training": tuned.training} | (vars(tuned.rollout) if rollout else {}))
    elif rollout:
        print_summary(tuned.rollout)
    else:
        say(tuned.model)


@with_settings("queries", "sample_queries", "near_copy", *_READING)
def evaluate(settings: Settings, source: Source, version: Version = None) -> None:
    """Recall@K, precision@K and MAP@R of a version, by label and by category, with intervals and the worst labels."""
    from lookalike.quality.evaluating import evaluate_version

    found = evaluate_version(settings, source, version)
    if settings.json_output:
        about = {"version": found.version, "model": found.model, "queries": found.queries, "index": found.index}
        return print_json(about | _as_document(found.result) | {"breakdown": found.breakdown})
    say(f"{found.version}, asked with {describe_queries(found.queries)}")
    say(f"Index recall@10 against exact search: {found.index['recall@10']:.3f}")
    say()
    levels = list(found.result.metrics)
    names = next(iter(found.result.metrics.values()))
    rows = ([name, *(_cell(found.result, level, name) for level in levels)] for name in names)
    print_table(rows, ["", *(f"{level} (95% interval)" for level in levels)])
    if worst := found.result.worst_labels:
        say()
        labels = ([each.label, f"{each.recall_at_1:.3f}", each.queries, each.mistaken_for] for each in worst)
        print_table(labels, ["worst labels", "recall@1", "queries", "mistaken for"])
    if (breakdown := found.breakdown) is None:
        return None
    for title, groups in {"products": breakdown.by_training, "categories": breakdown.by_category}.items():
        if groups:
            say()
            figures = ([each.name, f"{each.recall:.3f}", each.queries] for each in groups)
            print_table(figures, [title, "label recall@1", "queries"])
    if breakdown.min_score:
        say()
        say(f"A min_score of {breakdown.min_score}.")
    return None


@with_settings(Argument("catalogue"), "store", "queries", "near_copy", *_READING)
def compare(
    settings: Settings,
    model: Annotated[list[str], typer.Option(help=f"{Settings.model_fields['model'].description} Repeat for each.")],
    fit: Fit = None,
    sample: Annotated[int, typer.Option(min=2, help="How many catalogue images, and at most how many queries.")] = 1000,
) -> None:
    """Measure several models on a sample of the catalogue, with their speed. Stores nothing."""
    from lookalike.quality.comparing import compare_models

    found = compare_models(settings, model, fit, sample)
    contenders = found.contenders
    if settings.json_output:
        documents = [
            {"name": each.model.name, "model": each.model.fingerprint, "dim": each.model.dim}
            | {"images_per_s": each.images_per_s, **_as_document(each.result)}
            for each in contenders
        ]
        return print_json({"gallery": found.gallery, "queries": found.queries, "models": documents})
    say(f"{found.gallery:,} catalogue images, asked with {describe_queries(found.queries)}")
    say()
    rows: list[list[object]] = [
        ["dimensions", *(each.model.dim for each in contenders)],
        ["images/s", *(f"{each.images_per_s:,.1f}" for each in contenders)],
    ]
    for level, names in contenders[0].result.metrics.items():
        rows += [[f"{level} {name}", *(_cell(each.result, level, name) for each in contenders)] for name in names]
    return print_table(rows, ["(95% intervals)", *map(public_uri, model)])


@with_settings("device")
def duplicates(
    settings: Settings,
    source: Source,
    threshold: Annotated[float, typer.Option(help="The cosine from which two images are duplicates.")] = 0.98,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Write the table as .csv or .parquet.")] = None,
    across_products: Annotated[
        bool, typer.Option("--across-products", help="Leave out the groups whose images are all of one product.")
    ] = False,
    version: Version = None,
) -> None:
    """List groups of near-identical images, largest first."""
    from lookalike.io.tables import to_parquet
    from lookalike.quality.duplicates import find_duplicates, to_csv

    if not 0 < threshold <= 1:
        raise UsageError(f"Expected --threshold to be a cosine above 0 and at most 1, found {threshold:g}.")
    write = {"csv": to_csv, "parquet": to_parquet}.get((output or "").rpartition(".")[2].lower())
    if output and not write:
        raise UsageError(f"Expected --output to end in .csv or .parquet, found {output}.")
    searcher = lookalike.open(source, version, settings.device)
    found = find_duplicates(searcher.index, searcher.items, threshold, across_products=across_products)
    if output and write:
        storage.write_bytes(absolute(output), write(found.table))
    if settings.json_output:
        return print_json({"threshold": threshold, **vars(found), "table": found.table.to_pylist()})
    if found.groups and not output:
        rows = ([row["group"], f"{row['score']:.3f}", row["id"], row["label"]] for row in found.table.to_pylist())
        print_table(rows, ["group", "score", "id", "label"])
        say()
    say(
        f"{found.groups:,} groups hold {len(found.table):,} of {searcher.index.count:,} items, at cosine {threshold:g}."
    )
    if found.precision is not None:
        say(f"Precision by label: {found.precision:.3f}, over {found.labelled_pairs:,} labelled pairs.")
    return None


def _as_document(result: Evaluation) -> dict[str, Any]:
    document = asdict(result)
    return document.pop("metrics") | document


def _cell(result: Evaluation, level: str, name: str) -> str:
    low, high = result.intervals[level][name]
    return f"{result.metrics[level][name]:.3f} ({low:.3f} to {high:.3f})"
