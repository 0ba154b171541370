# modelyard run configs/text-ranking.yaml --input queries.jsonl --output scores.jsonl
task: text-ranking
model: cross-encoder/ms-marco-MiniLM-L6-v2
pipeline:
  function_to_apply: sigmoid
