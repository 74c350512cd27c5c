"""Image files: finding, decoding and redrawing them."""
