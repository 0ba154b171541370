# modelyard run configs/text-generation.yaml --chat "Why is the sky blue?"
task: text-generation
device: auto
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: int8 # leave it out for transformers' exact tokens
pipeline:
  max_new_tokens: 128
  repetition_penalty: 1.1
