task: image-feature-extraction
model: facebook/dinov2-small
preprocessor:
  type: image-feature-extraction
  background: white
