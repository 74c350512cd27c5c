seed: 1
numerics: auto
precision: float32
model:
  _target_: mnistlab.models.vgg.VGG
  name: vgg
  input_size: null
  stages:
  - - 4
  - - 8
  dropout: 0.1
dataset:
  source: digits.npz
  size: null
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
  crop: 1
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
  lr: 0.02
  weight_decay: 0.0
  name: adam
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup: 0.0
device:
  name: cpu
  id: 0
  threads: null
distributed:
  world_size: 1
  exchange: plain
trainer:
  max_epochs: 2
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
  name: interrupted
  tags: {}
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
