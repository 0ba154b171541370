"""ViT's and ResNet-50's labels for JPEG files, with the time to decode and resize them."""

import tempfile
from pathlib import Path

from benchmarks import batching as b
from benchmarks import metrics, photographs
from benchmarks.harness import Bench, Engine
from benchmarks.report import Report, Table, Target, leads, verdicts

ROUNDS = 5
OURS, PEER = Engine(b.FP32, "modelyard:ImageClassifier"), Engine("transformers", "transformers:ImageClassifier")
ENGINES = [OURS, PEER, OURS.control()]

MODELS = {"ViT": ("google/vit-base-patch16-224", 8), "ResNet-50": ("microsoft/resnet-50", 16)}  # with files a round
BATCH_SIZES = (1, 4, 8, 16)
IMAGES, SAME, DIFFERENCE = "Images a second", "Same five labels", "Largest difference"


def run(bench: Bench) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        paths = photographs.write(Path(folder), max(count for _, count in MODELS.values()))
        measures = [measure(bench, job, model, paths[:count]) for job, (model, count) in MODELS.items()]
    tables, speeds = zip(*measures, strict=True)
    return Report([*tables, verdicts(speeds)], [leads({target.measure: target.value for target in speeds})])


def measure(bench: Bench, job: str, model: str, paths: list[str]) -> tuple[Table, Target]:
    kilobytes = sum(Path(path).stat().st_size for path in paths) / len(paths) / 1000
    table = Table(
        f"{model}, on {len(paths)} JPEG files of {photographs.WIDTH} x {photographs.HEIGHT} pixels and "
        f"{kilobytes:.0f} kB on average. Labels and scores are compared with transformers'.",
        {IMAGES: ".2f", b.BATCH: "", SAME: "", DIFFERENCE: ".1e"},
    )
    with bench.start_all(ENGINES, model) as workers:
        result = b.in_bulk(workers, paths, [size for size in BATCH_SIZES if size <= len(paths)], bench.rounds)
    b.put_best_speeds(table, IMAGES, result, len(paths))
    answers = [b.first_answers(result, engine.name) for engine in (PEER, OURS)]
    if all(answers):
        labels = ([[label for label, _ in best] for best in side] for side in answers)
        theirs, ours = ([score for best in side for _, score in best] for side in answers)
        table.put(OURS.name, SAME, metrics.agreement(*labels))
        table.put(OURS.name, DIFFERENCE, max(abs(x - y) for x, y in zip(theirs, ours, strict=True)))
    return table, Target(f"{job}, fp32, from JPEG files", b.over(result, OURS.name, PEER.name), "at least", 1.3)
