# The settings of Apache SINGA's MLP example.
defaults:
  - override /model: mlp
  - override /dataset: mnist
  - override /optimizer: sgd

model: {init: singa}
dataset: {mean: 0, std: 1}
optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 1.0e-5}
trainer: {max_epochs: 2, batch_size: 128}
