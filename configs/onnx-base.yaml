# build_pipeline(config="configs/onnx-base.yaml") takes arrays by name. pipe.model.signature lists them.
task: onnx-base
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx # or a path, such as ./classifier.onnx
pipeline:
  batch_size: 32
