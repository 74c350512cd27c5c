"""From a torch model to an ONNX graph that takes bytes as image files hold them."""

import logging
import warnings

import onnx
import torch
from torch import Tensor, nn

from mnistlab.errors import MnistlabError
from mnistlab.inference.card import INPUT, OUTPUT, Card

OPSET = 18


class Standardising(nn.Module):
    def __init__(self, model: nn.Module, card: Card) -> None:
        super().__init__()
        self.model = model
        self.mean = nn.Buffer(255 * torch.tensor(card.mean).view(-1, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(card.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images.permute(0, 3, 1, 2).contiguous().float() - self.mean) / self.std)


def to_onnx(model: nn.Module, card: Card) -> onnx.ModelProto:
    example = torch.zeros(2, *card.size, card.image_shape[2], dtype=torch.uint8)  # 1 would fix the batch size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Standardising(model, card).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise MnistlabError(
            f"the model of run {card.run_id} has no ONNX form: {cause}\n"
            "Its forward must suit torch.export: use torch.where in place of an `if` on a tensor's values"
        ) from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto


def stamped(proto: onnx.ModelProto, card: Card) -> bytes:
    onnx.helper.set_model_props(proto, card.metadata())
    return proto.SerializeToString()
