run:
  dir: ${paths.root_dir}/logs/${now:%Y-%m-%d_%H-%M-%S}
