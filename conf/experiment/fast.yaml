# 99 % on MNIST in one epoch.
defaults:
  - override /model: cnn
  - override /dataset: mnist
  - override /optimizer: adam
  - override /schedule: one_cycle

loss: {label_smoothing: 0.2}
optimizer: {lr: 0.005, betas: [0.8, 0.99]}
trainer: {max_epochs: 1, batch_size: 64}
