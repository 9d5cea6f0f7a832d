"""These tests need JAX. `.ci/checks/autoshard` runs them, and lets none be skipped."""
