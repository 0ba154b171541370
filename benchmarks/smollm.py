"""The suite that both sizes of SmolLM2 run: three precisions by three workloads, with quality and memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import footprint, quality
from benchmarks import generators as g
from benchmarks.harness import Bench, Engine, turns
from benchmarks.remembered import reference
from benchmarks.report import Report, Table, Target, lead, verdicts
from benchmarks.workloads import Corpus, Workload

ONE = Workload("One stream", 1, 32, 64)
WORKLOADS = (ONE, Workload("Eight streams", 8, 32, 32), Workload("Long prompt", 1, 512, 1))
BOUNDS = {"fp32": (1.3, 1.5, 1.2), "int8": (1.4, 1.6, 1.7), "int4": (1.6, 1.6, 1.4)}  # for each workload
CONTROL = g.OURS["int8"].control()
SAME, KL = "Same tokens", "KL"


def lineup(*variants: Engine) -> list[Engine]:
    """The control stands among the peers, so that its turns are as far from its twin's as theirs are."""
    middle = len(g.PEERS) // 2
    return [*g.OURS.values(), *variants, *g.PEERS[:middle], CONTROL, *g.PEERS[middle:]]


def run(bench: Bench, model: str, engines: Sequence[Engine]) -> Report:
    corpus = Corpus(model)
    prompts = corpus.schedule(WORKLOADS, bench.rounds)
    footprints = {} if bench.speed_only else footprint.measure(bench, model, (prompts[ONE][0], ONE.new_tokens))

    with bench.start_all(engines, model) as workers, reference(bench, g.REFERENCE, model) as ask:
        judged = [engine for engine in engines if engine != CONTROL and not bench.speed_only]
        divergences = quality.divergences(judged, workers, model, corpus.token_ids, ask)
        rivals = {precision: g.rivals(precision, g.PEERS, divergences) for precision in g.OURS}
        screened = [engine.name for engine in (*g.PEERS, *g.PORTABLE)]
        classes = [names for precision, names in rivals.items() if g.OURS[precision].name in workers]
        generate = turns(workers, "generate")
        races = {each: each.race(generate, prompts[each], screened if classes else (), classes) for each in WORKLOADS}

        same: dict[str, Counter[bool]] = defaultdict(Counter)
        for workload, race in () if bench.speed_only else races.items():
            rounds = [(each, workload.new_tokens) for each in prompts[workload][1:]]
            for name, matches in quality.matches(race, rounds, ask).items():
                same[name].update(matches)
        bits = [] if bench.speed_only else list(quality.same_bits(workers, corpus.token_ids))

    speeds = speed_table(model, WORKLOADS)
    for workload, race in races.items():
        speeds.put_speeds(workload.name, race, workload.counted_tokens)
    for name, counts in same.items():
        speeds.put(name, SAME, f"{counts[True]} of {counts.total()}")
    for name, divergence in divergences.items():
        speeds.put(name, KL, divergence)

    targets, headline = [], headline_table(WORKLOADS)
    for precision, engine in g.OURS.items():
        for (workload, race), bound in zip(races.items(), BOUNDS[precision], strict=True):
            if comparison := race.compare(engine.name, rivals[precision]):
                targets.append(Target(f"{precision}: {workload.name.lower()}", comparison, "at least", bound))
                headline.put(f"{short_name(model)}, {precision}", workload.name, lead(comparison))
    targets += [*quality_targets(same, divergences), *bits, *footprint.targets(footprints, model)]
    return Report([speeds, footprint.table(footprints), verdicts(targets)], [headline])


def short_name(model: str) -> str:
    return model.partition("/")[2].removesuffix("-Instruct")


def speed_table(subject: str, workloads: Sequence[Workload]) -> Table:
    shapes = ", ".join(workload.shape for workload in workloads)
    columns = {workload.name: ",.1f" if workload.new_tokens > 1 else ",.0f" for workload in workloads}
    return Table(f"{subject}, in tokens a second, on {shapes}.", {**columns, SAME: "", KL: ".4f"})


def headline_table(workloads: Sequence[Workload]) -> Table:
    return Table("", {workload.name: "" for workload in workloads}, corner="Over the fastest peer, without drafts")


def quality_targets(same: Mapping[str, Counter[bool]], divergences: Mapping[str, float]) -> Iterator[Target]:
    if exact := same.get(g.OURS["fp32"].name):
        yield Target("fp32: completions that differ from transformers'", exact[False], "at most", 0, "{}")
    for precision, most in g.MOST_KL.items():
        yield Target(f"{precision}: KL", divergences.get(g.OURS[precision].name), "at most", most, "{:.4f}")
