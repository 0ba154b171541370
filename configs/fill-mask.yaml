# modelyard run configs/fill-mask.yaml "The capital of France is [MASK]."
task: fill-mask
model: answerdotai/ModernBERT-base
pipeline:
  top_k: 3
