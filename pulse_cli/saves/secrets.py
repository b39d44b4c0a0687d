"""Finds private keys and access tokens in the bytes of a checkpoint that are no tensors."""

import posixpath
import re
import string
from collections.abc import Iterator, Sequence
from itertools import islice

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.checkpoints.file_types import may_hold_weights
from pulse_cli.checkpoints.listing import matches

# A key needs its body, since code and vocabularies may hold its first line. In JSON its line breaks are escaped.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{32}|Proc-Type|Version|Comment)"
    rb"|PuTTY-User-Key-File-\d: "
)
_TOKENS = {
    "a Hugging Face token": rb"(?:hf|api_org)_[A-Za-z0-9]{34}",
    "a GitHub or GitLab token": rb"gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{60}|glpat-[\w-]{20}",
    "an AWS access key": rb"(?<![A-Z0-9])(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Z0-9])",
    "a Google key": rb"AIza[\w-]{35}|ya29\.[\w-]{40}",
    "an API key": rb"(?<![a-z])sk-(?:[a-z0-9]+-){0,2}(?=[\w-]*[A-Z])[\w-]{32}|xox[abp]-\d[\w-]{24}|wandb_v1_\w{32}",
    "a URL with a password": rb"://[\w.%-]*:(?=[^@/\s]*\d)[^@/\s\"'{$<]{8,}@[\w-]|[?&]sig=[\w%]{32}",
    "an access token": (
        rb"(?i:(?:api|access|secret|account|wandb)[_-]?key|token|secret|password|bearer|wandb login)"
        rb"""["']?\s*[:= ]\s*["']?(?:eyJ[\w-]{16,}\.|(?=[\w/+-]*\d)[\w/+-]{24,}(?![\w/+.(\[-]))"""
    ),
}
_PLACEHOLDER = re.compile(rb"[xX0]{12}")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab*", "merges.txt", "*.tiktoken", "*.model", "*.spm", "*.gguf")
# Every token has such a run, and headers and indexes have none. Looking for one is far quicker than the patterns.
_RUN = b"a" * 12
_TO_CLASSES = bytes(ord("a") if chr(byte) in string.ascii_letters + string.digits else 0 for byte in range(256))
_OVERLAP = 1024  # bytes, so that nothing hides on the border of two blocks
_BLOCKS_OF_WEIGHTS = 32  # of a segment that is likely to be weights in a format that pulse does not read


def secret_in(path: str, segments: Sequence[Segment]) -> str | None:
    """The kind of secret that a file holds. A vocabulary may hold any string, so there only keys count."""
    is_vocabulary = matches(posixpath.basename(path), _VOCABULARIES)
    for text in _texts(path, segments):
        if (b"PRIVATE KEY" in text or b"PuTTY-" in text[:_OVERLAP]) and _PRIVATE_KEY.search(text):
            return "a private key"
        if is_vocabulary or not (b"://" in text or _RUN in text.translate(_TO_CLASSES)):
            continue
        for kind, pattern in _TOKENS.items():
            if not all(map(_PLACEHOLDER.search, re.findall(pattern, text))):
                return kind
    return None


def _texts(path: str, segments: Sequence[Segment]) -> Iterator[bytes]:
    for spec, content, _ in (segment for segment in segments if not segment.spec.is_tensor):
        text = b""
        for block in islice(blocks_of(content), _BLOCKS_OF_WEIGHTS if may_hold_weights(path, spec.size) else None):
            text = text[-_OVERLAP:] + block.tobytes().replace(b"\0", b"")  # so UTF-16 reads as ASCII
            yield text
