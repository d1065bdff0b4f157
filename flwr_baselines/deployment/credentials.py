"""Creates a throwaway certificate authority, server and site certificates, and a token."""

import os
import secrets
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import trustme

from flwr_baselines.deployment.security import site_name
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import require_absent, writable


def make_credentials(folder: Path, hosts: list[str], sites: int = 0) -> None:
    """Writes the certificates, their keys and a token into `folder`.

    The authority's key is never written, so nobody can sign another certificate with it.
    """
    names = dict.fromkeys([*(host.strip("[]") for host in hosts), "localhost", "127.0.0.1", "::1"])
    authority = trustme.CA(organization_name="flwr-baselines test authority", path_length=0)
    expiry = datetime.now(UTC) + timedelta(days=365)
    try:
        if any(not name or set(name) & set("/@") for name in names):
            raise ValueError
        server = authority.issue_cert(*names, not_after=expiry)
    except ValueError:
        problem = "expected a name or an IP address, without a port"
        raise InputError(f"--host {' '.join(hosts)}: {problem}") from None
    files = {
        "ca.pem": authority.cert_pem.bytes(),
        "server.pem": server.cert_chain_pems[0].bytes(),
        "server.key": server.private_key_pem.bytes(),
        "token": f"{secrets.token_urlsafe(32)}\n".encode(),
    }
    for name in map(site_name, range(sites)):
        # Under a host name that nobody can dial, a site cannot pass for the server.
        site = authority.issue_cert(f"{name}.invalid", common_name=name, not_after=expiry)
        files[f"{name}.pem"] = site.cert_chain_pems[0].bytes()
        files[f"{name}.key"] = site.private_key_pem.bytes()
    require_absent(*(folder / name for name in files))
    with writable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            opener = partial(os.open, mode=0o644 if name.endswith(".pem") else 0o600)
            with open(folder / name, "xb", opener=opener) as file:
                file.write(content)
