# modelyard run configs/question-answering.yaml --input questions.csv --output answers.jsonl
task: question-answering
model: distilbert/distilbert-base-cased-distilled-squad
pipeline:
  max_answer_len: 30
