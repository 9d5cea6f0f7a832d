"""Explain the "Involuntary full rematerialization" warnings in an XLA log."""
