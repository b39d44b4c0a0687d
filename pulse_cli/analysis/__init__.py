"""Will pulse help a run? What changes from step to step, and what that costs."""
