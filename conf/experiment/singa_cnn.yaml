# The settings of Apache SINGA's CNN example, without its mirroring and cropping of digits.
defaults:
  - override /model: cnn
  - override /dataset: mnist
  - override /optimizer: sgd

model: {init: singa}
dataset: {mean: 0, std: 1}
optimizer: {lr: 0.005, momentum: 0.9, weight_decay: 1.0e-5}
trainer: {max_epochs: 1, batch_size: 64}
