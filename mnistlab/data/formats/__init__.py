"""One reader for each format. Each turns a path into `Contents`."""
