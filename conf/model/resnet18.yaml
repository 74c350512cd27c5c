name: resnet18
_target_: mnistlab.models.resnet.ResNet
depth: 18
width: 64
dropout: 0.0
