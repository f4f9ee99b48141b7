"""What the gate's numbers suggest doing next."""

from collections.abc import Iterator
from dataclasses import dataclass

from lookalike.records.manifest import Gate, Manifest

_GOOD_RECALL = 0.8
_RANKING_GAP = 0.1
_FEW_QUERIES = 100
_MANY_UNMATCHED = 0.2


@dataclass(frozen=True)
class Advice:
    seen: str
    remedy: str
    command: str | None = None


def advise(manifest: Manifest) -> list[Advice]:
    gate = manifest.gate
    # Recall from a broken index says nothing about the model or the queries.
    if any(finding.check == "integrity" for finding in gate.refusals):
        return []
    if "label" in gate.metrics:
        return [*_on_recall(gate, tunable=manifest.model is not None), *_on_queries(gate)]
    seen = "Nothing measures whether searches find the right product."
    return [
        Advice(seen, "Give the catalogue a label column that names each image's product, with several images each.")
    ]


def _on_recall(gate: Gate, *, tunable: bool) -> Iterator[Advice]:
    first, ten = gate.metrics["label"]["recall@1"], gate.metrics["label"]["recall@10"]
    category = gate.metrics.get("category", {}).get("recall@1", 0)
    finetune = "lookalike finetune CATALOGUE --store STORE" if tunable else None
    if ten >= _GOOD_RECALL and ten - first >= _RANKING_GAP:
        yield Advice(
            f"The right product is in the top ten for {ten:.0%} of queries, but first for only {first:.0%}.",
            "Fine-tune the model on your labels, or re-rank the top results.",
            finetune,
        )
    elif ten < _GOOD_RECALL <= category:
        yield Advice(
            f"The model finds the right category first for {category:.0%} of queries, "
            f"but misses the product in the top ten for {1 - ten:.0%}.",
            "Re-ranking can't recover those. Fine-tune the model to tell your products apart.",
            finetune,
        )
    elif ten < _GOOD_RECALL:
        yield Advice(
            f"The right product is missing from the top ten for {1 - ten:.0%} of queries.",
            "Look for wrong labels among the worst misses, then fine-tune or try another model.",
            finetune,
        )


def _on_queries(gate: Gate) -> Iterator[Advice]:
    if not (queries := gate.queries):
        return
    if queries.kind == "catalogue-sample":
        yield Advice(
            "The queries come from the catalogue, where shots of one product look alike, so recall is flattered.",
            "Measure with photos like your customers'.",
            "--queries CATALOGUE",
        )
    if 0 < queries.used < _FEW_QUERIES:
        yield Advice(
            f"With so few queries, each one moves recall by {100 / queries.used:.1f} points.",
            "Use a few hundred, so that the gate can tell a loss from chance.",
        )
    if queries.unmatched > _MANY_UNMATCHED * (queries.used + queries.unmatched):
        yield Advice(
            f"{queries.unmatched:,} queries have no other image of their product in the index.",
            "Check that labels are spelt the same everywhere, and that products have more than one image.",
        )
