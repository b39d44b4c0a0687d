"""What file systems, desktops and download tools leave in a folder. It is no part of the checkpoint."""

import re
from collections.abc import Collection

from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES

_DOWNLOAD = re.compile(r"(.*[^/])(\.(?:incomplete|crdownload|part|partial|filepart|aria2)|_\.gstmp)", re.DOTALL)
_LITTER = re.compile(
    r"""(?:^|/)(?:
        \._[^/]* | \.DS_Store | __MACOSX | Thumbs\.db | desktop\.ini | [^/]*:Zone\.Identifier
        | \.nfs[0-9a-f]{4,} | \.fuse_hidden[0-9a-f]+ | \.smbdelete\w+  # deleted, but still open somewhere
        | \.tmp[0-9A-Za-z]{6}  # safetensors writes there, and renames when it is done
        | \.Trash-\d+ | \.ipynb_checkpoints | \.[^/]+\.swp
        | \.cache/huggingface | \.huggingface/download
    )(?:/|$)""",
    re.VERBOSE,
)


def is_leftover(path: str) -> bool:
    return bool(_LITTER.search(path) or _DOWNLOAD.fullmatch(path))


def unfinished_weights(present: Collection[str]) -> list[str]:
    """The downloads that show a file of weights to be on its way. aria2 writes under the final name."""
    downloads = filter(None, (_DOWNLOAD.fullmatch(path) for path in present if not _LITTER.search(path)))
    return sorted(
        download[0]
        for download in downloads
        if download[1].endswith(WEIGHT_SUFFIXES) and (download[1] not in present or download[2] == ".aria2")
    )
