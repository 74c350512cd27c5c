seed: 0
numerics: auto
precision: float32
model:
  _target_: mnistlab.models.mlp.MLP
  name: mlp
  input_size: null
  hidden_size: 8
  init: he
dataset:
  source: digits.npz
  size:
  - 6
  - 6
  channels: null
  image_root: null
  mean: null
  std: null
  validation: 0.2
  split_seed: 0
  test: null
  labels: null
  image_column: null
  label_column: null
  encoding: null
  channel_order: null
  transposed: null
  pixel_range: null
  fit: null
  folds: null
  fold: 0
  rules: 2
augment:
  crop: 0
  flip: false
  cutout: 0
  rotate: 0.0
  area:
  - 1.0
  - 1.0
  aspect: 1.0
  mixup: 0.0
  cutmix: 0.0
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
  weight: null
optimizer:
  lr: 0.1
  weight_decay: 1.0e-05
  name: sgd
  momentum: 0.9
schedule:
  name: constant
  warmup: 0.0
device:
  name: cpu
  id: 0
  threads: null
distributed:
  world_size: 1
  exchange: plain
trainer:
  max_epochs: 1
  max_steps: null
  batch_size: 16
  eval_batch_size: 250
  clip_norm: null
  patience: null
  graph: true
  accumulate: null
  ema: null
  sampling: shuffle
  select: accuracy
run:
  name: optimizer.lr=0.1 seed=0
  tags:
    mnistlab.sweep: sweep-784ab97b
    mnistlab.sweep_name: sweep-784ab97b
    mnistlab.trial: 7782da8eaced5a27-0
  track: false
  init_from: null
  log_every: 4
  verbosity: 0
  checkpoint_seconds: 50.0
  keep_checkpoints: 3
parameters:
  freeze: []
  thaw: []
  groups: []
  decay_vectors: true
