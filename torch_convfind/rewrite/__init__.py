"""Changes how a model runs, in place: `patch` reroutes its convolutions, and `fuse` also merges what follows them."""
