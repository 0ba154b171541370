# modelyard run configs/translation.yaml "The house is wonderful."
task: translation
model: google-t5/t5-small
pipeline:
  src_lang: en
  tgt_lang: de # or fr, ro
