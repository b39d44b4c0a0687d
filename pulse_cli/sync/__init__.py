"""The verbs that move versions between folders and streams."""
