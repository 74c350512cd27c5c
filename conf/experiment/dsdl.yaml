# The settings of DSDL's PyTorch tutorial: MNIST as RGB with ImageNet's statistics, and a head for 1,000 classes.
defaults:
  - override /model: resnet18
  - override /dataset: mnist
  - override /optimizer: sgd

model: {num_classes: 1000}
dataset:
  channels: 3
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
optimizer: {lr: 0.01, momentum: 0.1, weight_decay: 0.0}
trainer: {max_epochs: 5, batch_size: 32}
run: {log_every: 100}
