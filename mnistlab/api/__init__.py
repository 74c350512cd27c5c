"""The verbs that build a model: train, resume and evaluate, and what they share."""
