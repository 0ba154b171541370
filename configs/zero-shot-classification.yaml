# modelyard run configs/zero-shot-classification.yaml "My card was charged twice."
task: zero-shot-classification
model: MoritzLaurer/deberta-v3-base-zeroshot-v2.0
pipeline:
  candidate_labels: [billing, shipping, praise]
  hypothesis_template: This message is about {}.
