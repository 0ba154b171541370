# modelyard run configs/text-summarization.yaml "The text of an article."
task: text-summarization
model: facebook/bart-large-cnn
pipeline:
  truncation: true # read the first 1,024 tokens of a longer text
