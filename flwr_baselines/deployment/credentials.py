"""A throwaway certificate authority, a server certificate and a token."""

import ipaddress
import os
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import require_absent, writable

_PEM = serialization.Encoding.PEM


def make_credentials(folder: Path, hosts: list[str]) -> None:
    """The authority's key is never written, so nobody can sign another certificate with it."""
    names = [_alternative_name(host) for host in dict.fromkeys([*hosts, "localhost", "127.0.0.1"])]
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = _draft("flwr-baselines test authority", authority_key).add_extension(
        x509.BasicConstraints(ca=True, path_length=0), critical=True
    )
    server = (
        _draft("flwr-baselines server", server_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    files = {
        "ca.pem": authority.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        "server.pem": server.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        "server.key": server_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        "token": f"{secrets.token_urlsafe(32)}\n".encode(),
    }
    require_absent(*(folder / name for name in files))
    with writable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o644 if name.endswith(".pem") else 0o600
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=named("flwr-baselines test authority"),
        subject_name=named(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # for sites whose clocks lag
        not_valid_after=now + timedelta(days=365),
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host or not host.isascii() or set(host) & set(":/ "):
            raise InputError(
                f"--host {host}: expected a name or an IP address, without a port"
            ) from None
        return x509.DNSName(host)
