"""Infer the layouts of an op's results, and the cheapest reshards that make its operands fit."""
