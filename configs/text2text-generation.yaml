# modelyard run configs/text2text-generation.yaml "The house is wonderful."
task: text2text-generation
model: google-t5/t5-small
pipeline:
  sub_task: translation_en_to_de # or translation_en_to_fr, translation_en_to_ro, summarization
