"""What runs inside an engine's worker, beside its model. It needs torch."""
