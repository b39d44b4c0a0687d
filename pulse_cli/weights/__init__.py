"""Live tensors, as sources and targets of versions. Trainers and engines share it, and it needs torch."""
