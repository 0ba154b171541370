# modelyard run configs/text-generation-drafts.yaml --chat "Why is the sky blue?"
# transformers' exact tokens, sooner: the same model in int8 guesses ahead, and fp32 checks several guesses in one step.
task: text-generation
device: cpu
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: fp32
  draft_model:
    precision: int8
