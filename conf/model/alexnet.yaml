name: alexnet
_target_: mnistlab.models.alexnet.AlexNet
dropout: 0.5
