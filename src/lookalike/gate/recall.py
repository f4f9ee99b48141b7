"""The index recall, label recall, rollout and hold checks."""

from lookalike.quality.labels import KS, Ranking
from lookalike.quality.metrics import chance_of_difference, paired_bounds, queries_needed
from lookalike.records.manifest import Finding, LabelRecall, Manifest
from lookalike.settings.gate import GateSettings

_USUALLY_LOST = 0.08
"""The share of queries that even a better model gets wrong where the old one was right."""


def check_index_recall(recall: float, floor: float, live: Manifest | None) -> Finding:
    before = f"{live.gate.metrics['index']['recall@10']:.3f}" if live else None
    rule = "Recall@10 against exact search"
    return Finding("index-recall", rule, recall >= floor, f"{recall:.3f}", f"at least {floor:g}", before)


def check_label_floor(ranking: Ranking | None, limits: GateSettings) -> list[Finding]:
    if limits.min_label_recall is None:
        return []
    rule = f"Label recall@{limits.label_recall_k}"
    limit = f"at least {limits.min_label_recall:g}"
    if ranking is None or not ranking.used("label"):
        return [Finding.of("label-recall.floor", rule, False, "no query has a possible match", limit)]
    recall = float(ranking.recall("label", limits.label_recall_k).mean())
    return [Finding.of("label-recall.floor", rule, recall >= limits.min_label_recall, f"{recall:.3f}", limit)]


def check_label_drop(
    now: LabelRecall | None, then: LabelRecall, same_queries: bool, growth: float, limits: GateSettings
) -> list[Finding]:
    """Compare the live model's recall on the candidate's items with what it was when the live version was gated.

    `growth` is the candidate's items over the live version's.
    """
    if now is None:
        value, limit = "no labelled query has a possible match", "must run, as it did for the live version"
        return [
            Finding.of("label-recall.queries", "Label recall", False, value, limit, f"{then.recall['recall@1']:.3f}")
        ]
    if not same_queries or now.kind != then.kind:
        return []
    findings = []
    if now.used < (least := then.used * min(growth, 1) / 2):  # With few queries, chance would excuse any fall.
        rule = "Queries that have a possible match"
        limit = f"at least {least:,.0f}"
        findings.append(Finding.of("label-recall.queries", rule, False, f"{now.used:,}", limit, f"{then.used:,}"))
    for name, before in then.recall.items():
        chance = 1.96 * chance_of_difference(now.recall[name], now.used, before, then.used)
        floor = before - max(limits.max_label_drop, chance)
        rule = f"Label {name} against the live version"
        limit = f"at least {max(floor, 0):.3f}"
        recall = now.recall[name]
        findings.append(Finding.of("label-recall.drop", rule, recall >= floor, f"{recall:.3f}", limit, f"{before:.3f}"))
    return findings


def queries_lost(uri: str) -> Finding:
    limit = "must be readable; give --queries, or --queries none"
    return Finding.of("label-recall.queries", "The live version's queries", False, f"can't be read at {uri}", limit)


def check_rollout(rankings: list[Ranking] | None, level: str, limits: GateSettings) -> list[Finding]:
    """The new model, then the live one, on the same queries. `level` decides: `label`, or `source` without labels."""
    rule = f"{level.capitalize()} recall@1: the worst change that chance allows (95%)"
    limit = f"at least {-limits.max_rollout_loss:+.3f}"
    if not rankings or not rankings[0].used(level):
        return [Finding.of("rollout.loss", rule, False, "no usable queries; give --queries", limit)]
    new, old = rankings

    def paired(level: str, k: int) -> tuple:
        both = (new.possible[level] > 0) | (old.possible[level] > 0)
        return new.right[level][both, :k].any(axis=1), old.right[level][both, :k].any(axis=1)

    now, then = paired(level, 1)
    worst = paired_bounds(now, then)[0]
    passed = worst >= -limits.max_rollout_loss
    value = f"{worst:+.3f}; it scored {now.mean():.3f} on {len(now):,} queries"
    if not passed and now.mean() >= then.mean():
        needed = queries_needed((now & ~then).mean(), (then & ~now).mean(), limits.max_rollout_loss)
        value += ", which are too few" + (f"; about {needed:,} like them would settle it" if needed else "")
    findings = [Finding.of("rollout.loss", rule, passed, value, limit, f"{then.mean():.3f}")]
    others = [(level, k) for k in KS[1:]] + [
        ("category", k) for k in KS if level != "category" and new.used("category")
    ]
    for name, k in others:
        now, then = (float(found.mean()) for found in paired(name, k))
        floor = then - limits.max_rollout_drop
        rule = f"{name.capitalize()} recall@{k}"
        limit = f"at least {max(floor, 0):.3f}"
        findings.append(Finding.of("rollout.drop", rule, now >= floor - 1e-9, f"{now:.3f}", limit, f"{then:.3f}"))
    return findings


def no_real_evidence(limits: GateSettings) -> str:
    large, small = (
        queries_needed(_USUALLY_LOST + gain, _USUALLY_LOST, limits.max_rollout_loss) for gain in (0.1, 0.03)
    )
    return (
        "A model that learnt from scenes can be judged only on real photos, and too few were held out, so the "
        f"candidate is staged. Give `rollout` labelled shoppers' photos that were not trained on as --queries: about "
        f"{large:,} would settle a gain of ten points, and {small:,} a gain of three."
    )


def live_model_lost(fingerprint: str) -> Finding:
    return Finding.of("rollout.baseline", "The live model", False, f"{fingerprint} is lost", "must be compared with")


def check_hold(held: bool) -> Finding:
    value = "rolled back, and nothing promoted since" if held else "none"
    return Finding("hold", "Hold after a rollback", not held, value, "none")
