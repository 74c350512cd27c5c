_target_: lightning.pytorch.loggers.CSVLogger
save_dir: ${paths.output_dir}
