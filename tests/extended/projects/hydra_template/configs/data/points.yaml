_target_: src.data.points.PointsData
path: ${paths.root_dir}/data/points.parquet
batch_size: 16
