"""Checks an address, its TLS files and its token. Beyond loopback, a connection must be secured."""

import hashlib
import hmac
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from flwr_baselines.config.yaml_reader import decode_text
from flwr_baselines.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:9092"
TOKEN_VARIABLE = "FLWR_BASELINES_TOKEN"
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Endpoint:
    address: str
    loopback: bool
    certificate: bytes | None = None
    """This side's own certificate."""
    key: bytes | None = field(default=None, repr=False)
    proof: str = field(default="", repr=False)
    """What a client presents: the token's digest, which has a fixed length and is plain ASCII."""
    authority: bytes | None = None
    """The certificate authority that must have signed the other side's certificate."""

    def accepts(self, shown: str | bytes) -> bool:
        raw = shown if isinstance(shown, bytes) else shown.encode()
        return not self.proof or hmac.compare_digest(raw, self.proof.encode())


@dataclass(frozen=True)
class TlsFiles:
    """The options --cert, --key and --ca."""

    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None


def site_name(client_id: int) -> str:
    """The common name in that site's certificate."""
    return f"site-{client_id}"


def server_endpoint(
    address: str, tls: TlsFiles, token_file: Path | None, insecure: bool
) -> Endpoint:
    if tls.ca and not (tls.cert or tls.key):
        raise InputError("--ca checks the sites' certificates, and so needs --cert and --key too")
    endpoint = _endpoint(address, tls, token_file)
    is_safe = endpoint.certificate and (endpoint.proof or endpoint.authority)
    return endpoint if is_safe or insecure else _on_loopback(endpoint, "--cert and --key")


def client_endpoint(
    address: str, tls: TlsFiles, token_file: Path | None, insecure: bool
) -> Endpoint:
    if (tls.cert or tls.key) and not tls.ca:
        raise InputError("--cert and --key need --ca, by which the server is checked")
    endpoint = _endpoint(address, tls, token_file)
    is_safe = endpoint.authority and (endpoint.proof or endpoint.certificate)
    return endpoint if is_safe or insecure else _on_loopback(endpoint, "--ca")


def _endpoint(address: str, tls: TlsFiles, token_file: Path | None) -> Endpoint:
    certificate, key = _identity(tls.cert, tls.key)
    authority = None
    if tls.ca is not None:
        authority = _read(tls.ca, "--ca")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(tls.ca)
        except ssl.SSLError:
            raise InputError(f"--ca: {tls.ca} is not a PEM certificate") from None
    return Endpoint(address, _is_loopback(address), certificate, key, _proof(token_file), authority)


def _identity(cert: Path | None, key: Path | None) -> tuple[bytes, bytes] | tuple[None, None]:
    if cert is None or key is None:
        if cert or key:
            raise InputError("--cert and --key go together")
        return None, None
    files = _read(cert, "--cert"), _read(key, "--key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(f"{cert} and {key} are not a PEM certificate and its plain key") from None
    kind = x509.load_pem_x509_certificate(files[0]).public_key()
    if not isinstance(kind, RSAPublicKey | EllipticCurvePublicKey):
        name = type(kind).__name__.removesuffix("PublicKey")
        raise InputError(f"{key} is an {name} key, but gRPC takes only RSA and ECDSA")
    return files


def _on_loopback(endpoint: Endpoint, tls_options: str) -> Endpoint:
    if not endpoint.loopback:
        raise InputError(
            f"{endpoint.address} is not a loopback address, so it needs TLS ({tls_options}) and a "
            f"token (--token-file or ${TOKEN_VARIABLE}) or a certificate for each site. The "
            "`credentials` command makes them. On a network that you trust, --insecure does without"
        )
    return endpoint


def _is_loopback(address: str) -> bool:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not found or not 0 < int(found[3]) < 2**16:
        raise InputError(f"--address {address}: expected HOST:PORT, such as {DEFAULT_ADDRESS}")
    host = found[1] or found[2]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _proof(token_file: Path | None) -> str:
    if token_file is not None:
        token = decode_text(_read(token_file, "--token-file")).strip()
    elif TOKEN_VARIABLE in os.environ:
        token = os.environ[TOKEN_VARIABLE].strip()
    else:
        return ""
    if len(token) < _SHORTEST_TOKEN:
        raise InputError(
            f"the token in {token_file or '$' + TOKEN_VARIABLE} has under {_SHORTEST_TOKEN} "
            "characters, so it could be guessed; the `credentials` command makes a good one"
        )
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _read(path: Path, option: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # Whoever types the token in place of its file should not find it in a log.
        named = "that file" if option == "--token-file" else path
        raise InputError(f"{option}: cannot read {named}: {error.strerror}") from None
