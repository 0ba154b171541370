import cohere
import numpy as np
import pytest

from tests.headed_checkpoints import ANSWER, CLASSIFY, RANK, TAG, save_headed
from tests.server.harness import named, refusal, serving

QUERY, DOCUMENTS = "A lazy dog", ["The quick fox", "dog", "/etc/passwd", "fox " * 99]


@pytest.fixture(scope="module")
def pipes(tmp_path_factory):
    made = {}
    for task in (RANK, CLASSIFY, TAG, ANSWER):
        save_headed(folder := tmp_path_factory.mktemp(task), task)
        made[task] = named(task, task, folder)
    return made


@pytest.fixture(scope="module")
def server(pipes):
    with serving(*pipes.values(), texts=8) as running:
        yield running


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_get_the_best_first(server, pipes, kind):
    scores = pipes[RANK]((QUERY, DOCUMENTS))["scores"]
    client = kind(api_key="unused", base_url=server.url)
    results = client.rerank(model=RANK, query=QUERY, documents=DOCUMENTS, top_n=3).results
    assert [each.index for each in results] == np.argsort(scores)[::-1][:3].tolist()
    assert [each.relevance_score for each in results] == sorted(scores, reverse=True)[:3]
    with pytest.raises(cohere.NotFoundError):
        client.rerank(model="rerank-v3.5", query=QUERY, documents=DOCUMENTS)


def test_documents_may_be_objects_and_come_back(server):
    client = cohere.Client(api_key="unused", base_url=server.url)
    results = client.rerank(
        query=QUERY, documents=[{"text": text} for text in DOCUMENTS], return_documents=True
    ).results
    assert sorted((each.index, each.document.text) for each in results) == list(enumerate(DOCUMENTS))


def test_labels_count_against_the_limit_of_texts(server):
    response = server.post(f"pipelines/{CLASSIFY}", input=["a"] * 3, options={"candidate_labels": "a,b,c"})
    assert "9 texts" in refusal(response)["message"]


def test_a_limit_on_tokens_cuts_the_documents(server):
    whole, cut = (
        server.post("rerank", query="dog", documents=["fox " * 9], **more).json()
        for more in ({}, {"max_tokens_per_doc": 8})
    )
    assert (whole["truncated"], cut["truncated"]) == (False, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 9}, "9 texts"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"model": CLASSIFY}, "this route needs text-ranking"),
        ({"documents": [{"text": "a", "title": "b"}]}, "title"),
    ],
)
def test_what_cannot_be_done_is_refused(server, change, message):
    assert message in refusal(server.post("rerank", **{"query": QUERY, "documents": DOCUMENTS, **change}))["message"]


@pytest.mark.parametrize(
    ("task", "inputs"),
    [
        (CLASSIFY, {"text": "fox", "text_pair": "dog"}),
        (TAG, ["The quick fox", "dog"]),
        (ANSWER, {"question": "dog", "context": "The quick fox"}),
        (RANK, {"source_sentence": QUERY, "sentences_to_compare": DOCUMENTS}),
    ],
)
def test_each_task_answers_on_the_pipeline_route(server, pipes, task, inputs):
    assert server.post(f"pipelines/{task}", input=inputs).json() == pipes[task](inputs)
