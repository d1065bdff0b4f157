"""The cryptographic building blocks of secure aggregation.

X25519, HKDF, AES-GCM and AES-CTR come from `cryptography`, and Shamir's secret sharing from
PyCryptodome.
"""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from clients.transforms.fixed_point import Summand

SECRET_BYTES = 16
"""The secret length that PyCryptodome's Shamir takes. Private keys derive from such secrets."""
_NONCE_BYTES = 12
_ZEROS = memoryview(bytes(2**18))


def new_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


def public_key(secret: bytes) -> bytes:
    return _private_key(secret).public_key().public_bytes_raw()


def agreed_secret(secret: bytes, peers_public_key: bytes) -> bytes:
    return _private_key(secret).exchange(X25519PublicKey.from_public_bytes(peers_public_key))


def split(secret: bytes, holders: Sequence[int], threshold: int) -> dict[int, bytes]:
    """Splits a secret into a share for each holder. `combine` needs the same list of holders."""
    shares = Shamir.split(threshold, len(holders), secret, ssss=False)
    return {holders[place - 1]: share for place, share in shares}


def combine(shares: Mapping[int, bytes], holders: Sequence[int], threshold: int) -> bytes:
    numbered = [(holders.index(holder) + 1, share) for holder, share in shares.items()]
    return Shamir.combine(numbered[:threshold], ssss=False)


def seal(agreed: bytes, label: str, content: bytes) -> bytes:
    """Encrypts and authenticates `content`. `unseal` needs the same label to open it."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(_key(agreed, "shares")).encrypt(nonce, content, label.encode())


def unseal(agreed: bytes, label: str, sealed: bytes) -> bytes:
    nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
    return AESGCM(_key(agreed, "shares")).decrypt(nonce, rest, label.encode())


def apply_mask(summand: Summand, seed: bytes, adds: bool) -> None:
    """Add or subtract the seed's key stream, in place. Each seed serves one sum only."""
    stream = Cipher(algorithms.AES(_key(seed, "mask")), modes.CTR(bytes(16))).encryptor()
    operation = np.add if adds else np.subtract
    for array in summand.arrays:
        step, kind = len(_ZEROS) // array.itemsize, array.dtype.newbyteorder("<")
        for start in range(0, len(array), step):
            piece = array[start : start + step]
            operation(piece, np.frombuffer(stream.update(_ZEROS[: piece.nbytes]), kind), out=piece)


def _private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_key(secret, "private key"))


def _key(material: bytes, purpose: str) -> bytes:
    info = f"flwr-baselines secure aggregation: {purpose}".encode()
    return HKDF(hashes.SHA256(), length=32, salt=None, info=info).derive(material)
