name: resnet34
_target_: mnistlab.models.resnet.ResNet
depth: 34
width: 64
dropout: 0.0
