# modelyard run configs/text-classification.yaml --input reviews.csv --output labels.jsonl
task: text-classification
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
pipeline:
  top_k: 1
  truncation: true
