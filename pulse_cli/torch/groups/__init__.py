"""Publishing and subscribing across the ranks of a process group, each of which takes its share."""
