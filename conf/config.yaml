# Later entries win: this file, the groups, an experiment, then flags and overrides.
defaults:
  - _self_
  - model: cnn
  - dataset: mnist
  - loss: cross_entropy
  - step: null
  - optimizer: sgd
  - schedule: constant
  - device: cpu
  - experiment@_global_: null

seed: 0
numerics: auto       # portable wherever the model allows it; or portable, general, native or unrepeatable
precision: float32   # float16 and bfloat16 are mixed precision, and native

model:
  input_size: null   # batches are resized to this; null is the data's size, or the least the model takes

dataset:
  size: null         # resize once, to a side or to [height, width]
  fit: null          # how to reach that size: stretch (null), crop the middle, or shrink: crop, and never enlarge
  channels: null     # convert once, to 1 (grey) or 3 (RGB)
  image_root: null   # where a DSDL set or a table keeps its images
  mean: null         # of pixels / 255; null takes it from the training split
  std: null
  validation: 0.0    # share of the training split to hold out
  split_seed: 0
  folds: null        # cut the training split into this many, and validate on one
  fold: 0
  test: null         # share to hold out where there is no test split; null is 1/8, and 0 trains on every image
  labels: null       # folders, names or tables; null goes by what is there
  image_column: null # a table's columns, by name or by number, where they are not plain
  label_column: null
  encoding: null     # of text files that are not Unicode, such as cp1252 or gbk
  channel_order: null  # of flat colour rows: first (plane by plane) or last
  transposed: null   # whether arrays hold each image column by column; null is true for EMNIST
  pixel_range: null  # [black, white] of pixels deeper than bytes; null is the training split's
  rules: 2           # the version of the rules by which sources are read

augment:
  crop: 0            # pad by this many pixels, then crop at random
  flip: false        # mirror half of the images
  cutout: 0          # side of a black square at a random place
  rotate: 0.0        # by up to this many degrees either way
  area: [1.0, 1.0]   # show a window of between these shares of the image; above 1 it shrinks
  aspect: 1.0        # the most by which that window is wider, or taller, than the image's shape
  mixup: 0.0         # blend pairs of images; the alpha of the beta distribution, such as 0.2
  cutmix: 0.0        # paste a part of one image into another; such as 1.0

parameters:
  freeze: []         # names of parameters or modules; * and ? are wildcards
  thaw: []           # exceptions to those
  groups: []         # such as {match: head, lr_scale: 10, weight_decay: 0}
  decay_vectors: true  # false: no weight decay on biases and norms

distributed:
  world_size: 1      # set by torchrun; without it, one process plays every rank
  exchange: plain    # or half (16-bit gradients), or partial (local updates)

trainer:
  max_epochs: null   # null is 2, or as many as max_steps needs
  max_steps: null
  batch_size: 64
  eval_batch_size: 250
  clip_norm: null
  accumulate: null   # take each batch in this many parts; null is one for each process
  sampling: shuffle  # or balanced: each class equally often
  ema: null          # score and keep an average of the weights, with this decay
  select: accuracy   # the validation metric that picks the best epoch
  patience: null     # stop after this many epochs without a better one
  graph: true        # fuse operations and reuse buffers; never changes a bit

run:
  name: null
  tags: {}
  track: true        # copy the run to MLflow as it goes
  init_from: null    # start from the final weights of this run
  log_every: 50      # steps
  verbosity: 0       # 1 prints the time spent in each operation
  checkpoint_seconds: 50
  keep_checkpoints: 3
