"""What trainers leave on disk, and the gate that decides what of it is handed on."""
