"""Self-contained HTML pages for a plan, a model plan and the audit of a training step."""
