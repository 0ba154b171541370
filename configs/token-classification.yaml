# modelyard run configs/token-classification.yaml "Ada Lovelace lived in London."
task: token-classification
model: dslim/bert-base-NER
pipeline:
  aggregation_strategy: first
