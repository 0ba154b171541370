"""Plain ONNX exports of encoders: traced by PyTorch, and quantised by ONNX Runtime's own tool."""

from pathlib import Path

from benchmarks.engines.checkpoints import converted


def exported(model: str, auto_class: str, precision: str) -> Path:
    fp32 = converted(model, "torch", "fp32.onnx", lambda path: _trace(model, auto_class, path))
    return fp32 if precision == "fp32" else converted(model, "onnxruntime", "int8.onnx", lambda path: _int8(fp32, path))


def _trace(model: str, auto_class: str, path: Path) -> None:
    import torch
    import transformers

    # Eager attention traces to a plain product, softmax and product.
    network = getattr(transformers, auto_class).from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    example = tokenizer(["One", "A longer one, so that the first is padded"], padding=True, return_tensors="pt")

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.network(**dict(zip(example, inputs, strict=True)))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in example},
        opset_version=17,
        dynamo=False,
    )


def _int8(source: Path, path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # Signed weights take the fastest kernels. Without VNNI, those overflow unless the range is reduced.
    quantize_dynamic(source, path, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
