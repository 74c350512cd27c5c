name: vgg
_target_: mnistlab.models.vgg.VGG
stages: [[32, 32], [64, 64], [128, 128]]
dropout: 0.0
