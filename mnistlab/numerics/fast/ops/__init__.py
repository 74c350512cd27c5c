"""Differentiable operations on nodes. Each takes the arguments of the torch function it stands for."""
