"""Let real trainers judge what `--as` writes. .ci/checks/trainers runs these."""
