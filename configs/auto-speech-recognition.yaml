task: auto-speech-recognition
model:
  source: openai/whisper-base
  precision: int8
pipeline:
  timestamps: word
