# The small vision transformer on MNIST.
defaults:
  - override /model: vit
  - override /dataset: mnist
  - override /optimizer: adamw
  - override /schedule: one_cycle

optimizer: {lr: 0.005}
loss: {label_smoothing: 0.1}
trainer: {max_epochs: 3, batch_size: 128}
