task: keyword-extraction
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
preprocessor:
  type: keyword-candidates
  max_words: 2
pipeline:
  top_n: 3
