"""Plain torch modules. Each takes the `in_channels`, `num_classes` and `image_size` that it needs."""
