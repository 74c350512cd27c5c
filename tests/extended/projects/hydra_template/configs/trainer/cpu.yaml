_target_: lightning.Trainer
default_root_dir: ${paths.output_dir}
accelerator: cpu
max_epochs: 2
