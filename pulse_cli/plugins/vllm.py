"""`vllm serve URL --load-format pulse`. vLLM calls `register` in every process, whether pulse is used or not."""

from argparse import Namespace
from typing import Any


def register() -> None:
    """vLLM has no hook between its arguments and its config, and would fetch a URL by itself."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parse_args, from_cli_args = FlexibleArgumentParser.parse_args, EngineArgs.from_cli_args.__func__

    def without_secrets(*given: Any, **options: Any) -> Any:
        if getattr(arguments := parse_args(*given, **options), "load_format", None) == "pulse":
            from pulse_cli.plugins.vllm_start import set_secrets_aside

            set_secrets_aside(arguments)
        return arguments

    def from_stream(kind: type, arguments: Namespace) -> Any:
        if getattr(arguments, "load_format", None) == "pulse":
            from pulse_cli.plugins.vllm_start import start_from_stream

            start_from_stream(arguments)
        return from_cli_args(kind, arguments)

    FlexibleArgumentParser.parse_args, EngineArgs.from_cli_args = without_secrets, classmethod(from_stream)
