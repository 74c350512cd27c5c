# For a pretrained model and your own images. Give both, as in: timm/resnet18.a1_in1k photos/
defaults:
  - override /optimizer: adamw
  - override /schedule: one_cycle

augment: {flip: true}
loss: {label_smoothing: 0.1}
optimizer: {lr: 4.0e-3, weight_decay: 0.05}
parameters: {decay_vectors: false}
trainer: {max_epochs: 5, batch_size: 64}
