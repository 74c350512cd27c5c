"""MLflow as a view of the run folders. Importing it costs seconds, so only processes apart do."""
