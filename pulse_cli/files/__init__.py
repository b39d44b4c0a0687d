"""The verbs that work on files: diff, apply, export, inspect, and the check of a patch."""
