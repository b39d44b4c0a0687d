"""Whether workers are ready: lag, status, reports and metrics."""
