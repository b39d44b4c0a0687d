from pulse_cli.weights.wholeness import check_is_not_split

__all__ = ["check_is_not_split"]
