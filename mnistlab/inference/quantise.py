"""8-bit weights and activations, with ranges taken from training images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

from mnistlab.data.dataset import Images
from mnistlab.inference.card import INPUT

# Those that have 8-bit kernels, or pass 8-bit values on. Rounding around any other only loses accuracy.
OPERATIONS = ["Conv", "Gemm", "MatMul", "Add", "Relu", "MaxPool", "AveragePool", "Reshape"]


class Calibration(CalibrationDataReader):
    def __init__(self, batches: Iterator[Images]) -> None:
        self._feeds = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, Images] | None:
        return next(self._feeds, None)


def quantise(source: Path, batches: Iterator[Images]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        prepared, result = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantize_static(
            prepared,
            result,
            Calibration(batches),
            op_types_to_quantize=OPERATIONS,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            reduce_range=True,  # with full-range weights, sums saturate on x86 CPUs that lack VNNI
        )
        return onnx.load(result)
