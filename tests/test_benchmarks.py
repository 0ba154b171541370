"""The benchmarks' own logic: spreads, verdicts, screening, rivals and generated pages."""

import json
from types import SimpleNamespace

import pytest

from benchmarks import batching, data, metrics, pages, races, records
from benchmarks import generators as g
from benchmarks.engines import Entity, Query, by_query, pairs_of
from benchmarks.harness import Reply
from benchmarks.ratios import Comparison, Difference, Ratio
from benchmarks.report import MET, MISSED, NO_WIN, NOISE, Table, Target, lead
from benchmarks.suites import kills, structured

CONTROL = Ratio.of([0.95, 1.0, 1.02])


def run(times, **screening):
    """A race in which each engine takes the given seconds in each round."""
    turns = {name: lambda n, seconds=seconds: Reply(None, seconds[n]) for name, seconds in times.items()}
    return races.race(turns, None, [(n,) for n in range(len(times["ours"]))], **screening)


@pytest.mark.parametrize(("rounds", "left_out"), [(1, 0), (5, 0), (7, 0), (8, 1), (10, 1), (11, 2), (20, 5)])
def test_a_spread_leaves_out_more_as_rounds_are_added(rounds, left_out):
    assert Ratio.of(reversed(range(rounds))) == ((rounds - 1) / 2, left_out, rounds - 1 - left_out, rounds)


@pytest.mark.parametrize(
    ("ratios", "control", "at_least", "at_most"),
    [
        ([1.55, 1.6, 1.7], CONTROL, MET, MISSED),
        ([1.3, 1.4, 1.45], CONTROL, MISSED, MET),
        ([1.55, 1.56, 1.57], CONTROL, NOISE, NOISE),  # the control strays further
        ([1.45, 1.8, 1.9], CONTROL, NOISE, NOISE),  # the spread holds the bound
        ([3, 3], CONTROL, NOISE, NOISE),
        ([3, 3, 3], None, NOISE, NOISE),
    ],
)
def test_a_verdict_needs_more_than_noise(ratios, control, at_least, at_most):
    comparison = Comparison(Ratio.of(ratios), control, "peer")
    assert Target("", comparison, "at least", 1.5).verdict == at_least
    assert Target("", comparison, "at most", 1.5).verdict == at_most


@pytest.mark.parametrize(
    ("added", "verdict"),
    [
        ([-0.2, 0.8, 1.9], MET),
        ([2.1, 2.6, 3], MISSED),
        ([1.6, 1.7, 1.8], NOISE),  # the control strays further
        ([0.5, 0.6, 2.1], NOISE),  # the spread holds the bound
        ([0, 0], NOISE),
    ],
)
def test_an_added_time_is_judged_against_the_control_too(added, verdict):
    difference = Difference(Ratio.of(added), Ratio.of([-0.5, 0, 0.1]), "free text")
    cells = Target("", difference, "at most", 2, "{:.1f} ms").cells()
    assert (cells["Result"], cells["Control"]) == (verdict, "0.0 ms (-0.5 to 0.1)")


def test_a_schema_is_charged_over_free_text_of_the_same_round():
    seconds = {structured.FREE: [1, 4, 2], structured.NEW: [2, 5, 3]}
    first = races.Race({name: [Reply(each, 9) for each in times] for name, times in seconds.items()})
    assert structured.added(first, structured.NEW) == ((1000, 1000, 1000, 3), None, structured.FREE)
    assert structured.added(first, structured.CACHED) is None


def test_a_longer_record_counts_for_more_tokens():
    lengths = {"ours": 50, "peer": 100}
    result = races.Race({name: [Reply(structured.Answer("", 9, tokens), 2)] for name, tokens in lengths.items()})
    assert result.ratio("ours", "peer").median == 1
    assert structured.per_token(result).ratio("ours", "peer").median == 0.5


def test_a_record_must_obey_the_whole_schema():
    texts = dict.fromkeys(("customer_name", "email", "city", "product"), "a")
    record = {**texts, "quantity": 1, "unit_price": 2, "payment": "card", "urgent": False}
    assert records.is_valid(json.dumps(record))
    assert not records.is_valid(json.dumps(record)[:-1])
    for fault in ({"city": "a" * 31}, {"quantity": "1"}, {"payment": "cheque"}, {"other": 1}):
        assert not records.is_valid(json.dumps(record | fault))


def test_new_schemas_share_no_key():
    assert records.renamed(1)["properties"].keys().isdisjoint(records.renamed(2)["required"])


def test_a_lead_within_noise_is_marked():
    assert lead(Comparison(Ratio.of([1.2, 1.3, 1.4]), CONTROL, "peer")) == "1.30x (1.20–1.40)"
    assert lead(Comparison(Ratio.of([1.01, 1.03, 1.04]), CONTROL, "peer")).endswith(NO_WIN)


def test_ratios_are_taken_round_by_round_over_the_fastest_rival():
    result = run({"ours": [1, 4, 2], "ours-control": [1, 4, 2], "near": [2, 8, 4], "far": [3, 12, 6]})
    assert result.compare("ours", ["far", "near", "absent"]) == ((2, 2, 2, 3), (1, 1, 1, 3), "near")
    assert result.compare("ours", ["absent"]) is None


def test_only_peers_that_cannot_be_the_fastest_of_a_class_leave():
    seconds = {"ours": 9, "fast": 1, "near": 1.2, "slow": 2, "exact": 3, "unranked": 0.5}
    classes = [["fast", "near", "slow", "exact"], ["exact"]]
    result = run({name: [each] * 4 for name, each in seconds.items()}, screened=list(seconds)[1:], classes=classes)
    rounds = {name: len(replies) for name, replies in result.replies.items()}
    assert rounds == {"ours": 4, "fast": 4, "near": 2, "slow": 1, "exact": 4, "unranked": 1}


def test_every_engine_opens_a_round():
    orders = ["".join(races.order(list("abcd"), number)) for number in range(4)]
    assert orders == ["abcd", "badc", "cdab", "dcba"]


def test_rivals_are_of_the_same_quality_or_better():
    divergences = {
        "ctranslate2-int8": 0.04,
        "openvino-q8_0": 0.03,
        "llama.cpp-q4_0": 0.3,
        "onnxruntime-genai-int4": 0.2,
    }
    exact, int8, int4 = (set(g.rivals(precision, g.PEERS, divergences)) for precision in g.OURS)
    assert exact == {"onnxruntime-genai-fp32", "llama.cpp-f16", "openvino-f16"}
    assert int8 == exact | {"llama.cpp-q8_0", "openvino-q8_0", "onnxruntime-genai-int8"}
    assert int4 == int8 | {"ctranslate2-int8", "llama.cpp-q4_0", "openvino-q4_0"}
    assert "onnxruntime-genai-int4" in g.rivals("int4", g.PEERS, divergences | {"modelyard-int4": 0.21})


def test_each_peer_is_met_at_its_own_best_batch_size():
    def worker(seconds):
        return SimpleNamespace(turn=lambda method, inputs, size=None: Reply(inputs, seconds[size]))

    seconds = {batching.FP32: {None: 1}, "slow": {1: 9, 8: 4, 32: 6}, "slow-int8": {1: 2, 8: 3, 32: 5}}
    result = batching.in_bulk({name: worker(each) for name, each in seconds.items()}, ["text"], (1, 8, 32), 3)
    assert batching.over(result, batching.FP32, "slow") == ((4, 4, 4, 3), None, "slow, batches of 8")
    assert batching.over(result, batching.INT8, "slow") is None
    assert batching.first_answers(result, "slow") == ["text"]

    table = Table("", {})
    batching.put_best_speeds(table, "Speed", result, 8)
    assert table.rows == {
        batching.FP32: {"Speed": 8},
        "slow": {"Speed": 2, batching.BATCH: "8"},
        "slow-int8": {"Speed": 4, batching.BATCH: "1"},
    }


def test_entities_are_compared_by_word_and_whole():
    texts = ["Ada Lovelace left", "for Rome ."]
    exact = [[Entity("PER", 0, 12)], [Entity("LOC", 4, 8)]]
    rough = [[Entity("PER", 0, 3)], [Entity("LOC", 4, 8)]]
    assert metrics.word_labels(texts, exact) == ["PER", "PER", None, None, "LOC"]
    assert metrics.share_alike(metrics.word_labels(texts, exact), metrics.word_labels(texts, rough)) == 4 / 5
    assert metrics.shared_entities(exact, rough) == 1 / 3


def test_scores_return_to_their_queries():
    queries = [Query("a", ["b", "c"]), Query("d", ["e"])]
    assert pairs_of(queries) == [("a", "b"), ("a", "c"), ("d", "e")]
    assert by_query(queries, [1, 2, 3]) == [[1, 2], [3]]


def test_wikitext_is_read_as_articles_and_sentences(monkeypatch):
    monkeypatch.setattr(data, "wikitext", lambda: " = A = \n\n One . Two . \n = = Part = = \n = B = \n Three . \n")
    assert data.articles() == {"A": ["One . Two ."], "B": ["Three ."]}
    assert data.wikitext_sentences() == ["One .", "Two .", "Three ."]
    assert data.spread(range(10), 3) == [0, 3, 6]


def test_a_suite_replaces_only_its_own_rows_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "HEADLINES", tmp_path / "headlines.json")
    monkeypatch.setattr(pages, "README", tmp_path / "README.md")
    pages.README.write_text("before\n<!-- speed -->\nstale\n<!-- /speed -->\nafter\n")
    for suite, speed in [("speech", "1x"), ("chat", "2x"), ("speech", "3x")]:
        pages.write_headlines(suite, "a CPU", [Table("", {"Speed": ""}, {suite: {"Speed": speed}}, "Job")])
    table = "| Job | Speed |\n| --- | ---: |\n| chat | 2x |\n| speech | 3x |"
    assert (
        pages.README.read_text() == f"before\n<!-- speed -->\n{table}\n\nMeasured on a CPU.\n<!-- /speed -->\nafter\n"
    )


@pytest.mark.parametrize(
    ("order", "once", "other"),
    [((0, 1, 2), 2, 0), ((0, 1), 1, 0), ((0, 1, 2, 2), 1, 2), ((0, 2, 1), 0, 2), ((0, 1, 3), 1, 1), ((0, 1, 4), 1, 1)],
    ids=["whole", "lost", "doubled", "swapped", "changed", "failed"],
)
def test_the_kills_suite_counts_every_way_to_spoil_an_output(order, once, other):
    lines = [{"index": 0, "error": "Bad."}, *({"index": min(n, 2), "result": {"ids": [n]}} for n in (1, 2, 3))]
    lines.append({"index": 2, "error": "Rank 1 died."})
    counts = kills.compare([lines[n] for n in order], lines[:3], kills.Job([], 3, "ids"))
    assert counts == {"Good rows": 2, "There once": once, "Other lines": other}
