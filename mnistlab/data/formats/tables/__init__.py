"""Tables as text: those that hold pixels, and those that list image files."""
