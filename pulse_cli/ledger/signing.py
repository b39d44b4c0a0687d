"""Ed25519 signatures of records. A record holds the SHA-256 of its objects, so they are covered too."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from pulse_cli import disk, staging
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import KEY_PREFIX
from pulse_cli.stores.urls import local_output

_CONTEXT = b"pulse record\n"  # a key that also signs other things cannot be tricked into signing a record
_UNUSABLE = (ValueError, TypeError, UnsupportedAlgorithm)


@dataclass(frozen=True)
class KeyFiles:
    private_key_file: str
    public_key_file: str
    public_key: str


def keygen(path: StrPath) -> KeyFiles:
    """Write a new signing key to `path`, for its owner's eyes only, and the public key to `path`.pub."""
    if not os.path.basename(path):  # noqa: PTH119 - Path drops a trailing slash
        raise InputError(f"{path} names a folder", hint="name the key's file")
    private, public = local_output(path), Path(f"{os.fspath(path)}.pub")
    if taken := next((file for file in (private, public) if os.path.lexists(file)), None):
        raise InputError(f"{taken} exists", hint="choose another name; a key is never replaced")
    key = Ed25519PrivateKey.generate()
    text = _text_of(key.public_key())
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with staging.workspace(private.parent) as folder:
        folder.chmod(0o700)
        disk.write_new(folder / "key", pem)
        (folder / "key").chmod(0o600)
        staging.publish(folder / "key", private)
    staging.replace_file(public, f"{text}\n".encode())
    return KeyFiles(str(private), str(public), text)


class Trust:
    """Accepts the records that any of these public keys signed, with `scope` before them."""

    def __init__(self, keys: Iterable[Ed25519PublicKey], scope: bytes = b"") -> None:
        self._keys, self._scope = list(keys), scope

    @classmethod
    def of(cls, keys: Iterable[StrPath], scope: bytes = b"") -> "Trust":
        return cls(map(_public_key, keys), scope)

    def accepts(self, data: bytes, label: str) -> bool:
        sealed = open_envelope(data, label)
        return self.has_signed(sealed.message, sealed.signature or "")

    def has_signed(self, message: bytes, signature: str) -> bool:
        for key in self._keys:
            try:
                key.verify(base64.b64decode(signature), _CONTEXT + self._scope + message)
            except (InvalidSignature, ValueError):
                continue
            return True
        return False

    def check(self, data: bytes, label: str) -> None:
        if not self.accepts(data, label):
            raise DamagedError(f"{label} is not signed by a trusted key")


class Signer:
    def __init__(self, path: StrPath) -> None:
        is_inline = isinstance(path, str) and path.lstrip().startswith("-----BEGIN")  # as from a secret's variable
        data = os.fsencode(path).strip() if is_inline else _read(path, "the signing key's file")
        load = serialization.load_ssh_private_key if b"OPENSSH" in data else serialization.load_pem_private_key
        try:
            key = load(data, None)
        except _UNUSABLE:
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{'the signing key' if is_inline else path} is not an unencrypted Ed25519 private key",
                hint="`pulse keygen` makes one",
            )
        self._key, self.trust, self.public_key = key, Trust([key.public_key()]), _text_of(key.public_key())

    def __call__(self, message: bytes) -> str:
        return base64.b64encode(self._key.sign(_CONTEXT + message)).decode()


def public_key_text(given: StrPath) -> str:
    """Of a file, or of a key that is given in its place."""
    return _text_of(_public_key(given))


def _text_of(key: Ed25519PublicKey) -> str:
    return KEY_PREFIX + base64.b64encode(key.public_bytes_raw()).decode()


def _public_key(given: StrPath) -> Ed25519PublicKey:
    is_inline = isinstance(given, str) and given.startswith(KEY_PREFIX)
    data = os.fsencode(given) if is_inline else _read(given, "a trusted key's file")
    key: object = None
    try:
        if data.startswith(KEY_PREFIX.encode()):
            key = Ed25519PublicKey.from_public_bytes(base64.b64decode(data[len(KEY_PREFIX) :]))
        else:
            key = (serialization.load_ssh_public_key if data[:4] == b"ssh-" else serialization.load_pem_public_key)(
                data
            )
    except _UNUSABLE:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{given} is not an Ed25519 public key", hint="give the .pub file of `pulse keygen`")
    return key


def _read(path: StrPath, what: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(1 << 16).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:  # the path is left out, since it may be a key that was pasted in its place
        raise InputError(f"cannot read {what}: {error.strerror}") from None
