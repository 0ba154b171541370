task: image-classification
model: microsoft/resnet-50
pipeline:
  top_k: 3
