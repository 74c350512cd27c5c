name: resnet50
_target_: mnistlab.models.resnet.ResNet
depth: 50
width: 64
dropout: 0.0
